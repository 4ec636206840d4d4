"""Messages between a simulation and its own workers: pickles on a pipe, with large arrays in an arena."""

import functools
import io
import pickle
import struct
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import IO, Any

import cloudpickle
import numpy as np

from covey.core.examples import Array
from covey.simulation.engines.arena import Arena, Place

_LENGTH = struct.Struct("<Q")
_SHARED_FROM_BYTES = 16 << 10


def send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(_LENGTH.pack(len(message)) + message)
    pipe.flush()


def receive_all(pipe: IO[bytes]) -> Iterator[bytes]:
    """Until the other end is gone."""
    while len(header := pipe.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(header)
        if len(message := pipe.read(length)) < length:
            return
        yield message


def _shared(place: Place, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    raise AssertionError("stands for an array in a pickle, and `loads` replaces it")


def dumps(value: Any, share: Callable[[Array], Place]) -> bytes:
    """Classes from a script or a notebook, which a worker cannot import, are sent whole."""
    written = io.BytesIO()
    pickler = _Pickler(written, pickle.HIGHEST_PROTOCOL)
    pickler.share = share
    pickler.dump(value)
    return written.getvalue()


def loads(message: bytes, arena: Arena, release: Callable[[Place], None] | None = None) -> tuple[Any, int]:
    """The value, and the bytes of its shared arrays.

    They are read-only. `release` is called with each one's place once it is no longer used.
    """
    unpickler = _Unpickler(io.BytesIO(message))
    unpickler.arena, unpickler.release, unpickler.sizes = arena, release, []
    return unpickler.load(), sum(unpickler.sizes)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    share: Callable[[Array], Place]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.nbytes >= _SHARED_FROM_BYTES and not value.dtype.hasobject:
            return _shared, (tuple(self.share(value)), value.shape, value.dtype)
        module = sys.modules.get(value.__module__) if isinstance(value, type | FunctionType) else None
        if module is None or _importable(module.__name__):
            return super().reducer_override(value)
        cloudpickle.register_pickle_by_value(module)
        try:
            return super().reducer_override(value)
        finally:
            cloudpickle.unregister_pickle_by_value(module)


@functools.cache
def _importable(module: str) -> bool:
    """False for code that was loaded straight from a file, which a worker could not find by name."""
    package = module.partition(".")[0]
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


class _Unpickler(pickle.Unpickler):
    arena: Arena
    release: Callable[[Place], None] | None
    sizes: list[int]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (__name__, _shared.__name__):
            return super().find_class(module, name)
        # Not a bound method: the unpickler's memo would then be a cycle that keeps every array alive.
        arena, release, sizes = self.arena, self.release, self.sizes

        def view(where: tuple[int, ...], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
            flat = arena.flat(Place(*where), shape, dtype)
            flat.flags.writeable = False
            sizes.append(flat.nbytes)
            if release:
                weakref.finalize(flat, release, Place(*where))
            return flat.reshape(shape)

        return view


class Publisher:
    """Copies each array into the arena once, and keeps it there for as long as the original lives.

    The arrays must never be written to afterwards.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._places: dict[int, tuple[Place, weakref.ref[Array]]] = {}

    def __call__(self, array: Array) -> Place:
        key = id(array)
        if key not in self._places:
            self._places[key] = (self._arena.put(array), weakref.ref(array, lambda _: self._forget(key)))
        return self._places[key][0]

    def close(self) -> None:
        self._places.clear()

    def _forget(self, key: int) -> None:
        self._arena.free(self._places.pop(key)[0])

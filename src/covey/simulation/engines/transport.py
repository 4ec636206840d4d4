"""Messages between a simulation and its own workers: pickles, whose large arrays travel beside them.

An engine decides how. It turns each array into a handle, and a handle back into the array's bytes.
"""

import functools
import io
import math
import pickle
import struct
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FunctionType
from typing import IO, Any, Generic, TypeVar

import cloudpickle
import numpy as np

from covey.core.examples import Array
from covey.errors import InputError, describe
from covey.simulation.workshop import Job, Setup, Training

_LENGTH = struct.Struct("<Q")
_SHARED_FROM_BYTES = 16 << 10

Handle = TypeVar("Handle")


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


def _shared(handle: object, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    raise AssertionError("stands for an array in a pickle, and `loads` replaces it")


def dumps(value: Any, share: Callable[[Array], object]) -> bytes:
    """Classes from a script or a notebook, which a worker cannot import, are sent whole."""
    written = io.BytesIO()
    pickler = _Pickler(written, pickle.HIGHEST_PROTOCOL)
    pickler.share = share
    pickler.dump(value)
    return written.getvalue()


def dumps_setup(setup: Setup, share: Callable[[Array], object]) -> bytes:
    try:
        return dumps(setup, share)
    except Exception as error:
        raise InputError(
            f"The model or plan cannot be sent to the workers ({describe(error)}). Pass a function that "
            "builds the model instead of the model itself, or use engine='inline'."
        ) from error


def loads(message: bytes, fetch: Callable[[Any], Array]) -> tuple[Any, int]:
    """The value, and the bytes of its shared arrays, which are read-only views of what `fetch` gives."""
    unpickler = _Unpickler(io.BytesIO(message))
    unpickler.fetch, unpickler.sizes = fetch, []
    return unpickler.load(), sum(unpickler.sizes)


def bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def self_contained(job: Job) -> Job:
    """For another machine, which could not open a client's state that is given as a path."""
    if not isinstance(job, Training):
        return job
    return replace(job, assignments=[replace(one, state=dict(one.state)) for one in job.assignments])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    share: Callable[[Array], object]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.nbytes >= _SHARED_FROM_BYTES and not value.dtype.hasobject:
            return _shared, (self.share(value), value.shape, value.dtype)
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
    fetch: Callable[[Any], Array]
    sizes: list[int]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (__name__, _shared.__name__):
            return super().find_class(module, name)
        # Not a bound method: the unpickler's memo would then be a cycle that keeps every array alive.
        fetch, sizes = self.fetch, self.sizes

        def view(handle: object, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
            array = fetch(handle)[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
            array.flags.writeable = False
            sizes.append(array.nbytes)
            return array

        return view


class Publisher(Generic[Handle]):
    """Calls `put` once for each array, and `free` when the array is gone.

    The arrays must never be written to afterwards.
    """

    def __init__(self, put: Callable[[Array], Handle], free: Callable[[Handle], None] | None = None) -> None:
        self._put, self._free = put, free
        self._handles: dict[int, tuple[Handle, weakref.ref[Array]]] = {}

    def __call__(self, array: Array) -> Handle:
        key = id(array)
        if key not in self._handles:
            self._handles[key] = (self._put(array), weakref.ref(array, lambda _: self._forget(key)))
        return self._handles[key][0]

    def close(self) -> None:
        self._handles.clear()

    def _forget(self, key: int) -> None:
        handle, _ = self._handles.pop(key)
        if self._free:
            self._free(handle)


class Enclosures(list[Handle]):
    """What travels with one message. An array's handle is its position here."""

    def __init__(self, enclose: Callable[[Array], Handle]) -> None:
        super().__init__()
        self._enclose = enclose

    def add(self, array: Array) -> int:
        self.append(self._enclose(array))
        return len(self) - 1

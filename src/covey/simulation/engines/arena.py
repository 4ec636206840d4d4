"""Shared memory that one process fills with arrays and others read.

It is a file with no name (on Windows, one that is deleted on closing), so nothing is left behind, however
the processes end.
"""

import mmap
import os
import sys
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from covey.core.examples import Array

_CHUNK = 256 << 20  # each mapping takes a file descriptor, so they are few and large
_PAGE = 4096


class Place(NamedTuple):
    chunk: int  # its offset in the file
    chunk_size: int
    offset: int
    size: int


class Arena:
    def __init__(self, descriptor: int, address: str) -> None:
        self.descriptor = descriptor
        self.address = address  # by which a child process opens it
        self._maps: dict[int, mmap.mmap] = {}
        self._free: defaultdict[int, list[Place]] = defaultdict(list)
        self._rest = Place(0, 0, 0, 0)

    @classmethod
    def create(cls) -> "Arena":
        if sys.platform == "win32":
            descriptor, path = tempfile.mkstemp()
            arena = cls.open(path)
            os.close(descriptor)
            return arena
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("covey")
        else:
            descriptor, path = tempfile.mkstemp()
            os.unlink(path)
        return cls(descriptor, str(descriptor))

    @classmethod
    def open(cls, address: str) -> "Arena":
        if sys.platform == "win32":
            return cls(os.open(address, os.O_RDWR | os.O_TEMPORARY | os.O_BINARY), address)
        return cls(int(address), address)

    def put(self, array: Array) -> Place:
        place = self._allocate(array.nbytes)
        np.copyto(self.read(place)[: array.nbytes].view(array.dtype).reshape(array.shape), array)
        return place

    def read(self, place: Place, release: Callable[[Place], None] | None = None) -> Array:
        """The bytes of a place. `release` is called once they and all views of them are gone."""
        if place.chunk not in self._maps:
            self._maps[place.chunk] = mmap.mmap(self.descriptor, place.chunk_size, offset=place.chunk)
        flat = np.frombuffer(self._maps[place.chunk], np.uint8, place.size, place.offset)
        if release:
            weakref.finalize(flat, release, place)
        return flat

    def free(self, place: Place) -> None:
        self._free[place.size].append(place)

    def close(self) -> None:
        """Mappings end with the last array that uses them."""
        self._maps.clear()
        os.close(self.descriptor)

    def _allocate(self, size: int) -> Place:
        # Four sizes to each doubling, so that places are reused though arrays differ a little.
        grain = max(1 << max(size.bit_length() - 3, 0), _PAGE)
        size = -(-size // grain) * grain
        if self._free[size]:
            return self._free[size].pop()
        rest = self._rest
        if rest.size < size:
            length = -(-size // _CHUNK) * _CHUNK
            rest = Place(rest.chunk + rest.chunk_size, length, 0, length)
            if sys.platform != "win32":  # where mapping extends the file
                os.ftruncate(self.descriptor, rest.chunk + length)
        self._rest = rest._replace(offset=rest.offset + size, size=rest.size - size)
        return rest._replace(size=size)

"""NumPy's .npy: a header, then the values. It is the form of an .npz's members and of cached arrays."""

import math
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from covey.data.arrays.mapped import Mapped


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    length: int  # of the header itself

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(file: IO[bytes]) -> Header:
    start, old = file.tell(), np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    return Header(*read(file), file.tell() - start)


def write_header(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})


def mapped(path: Path, start: int = 0) -> Mapped:
    """The array whose header is `start` bytes into the file."""
    with path.open("rb") as file:
        file.seek(start)
        header = read_header(file)
    return Mapped.at(path, start + header.length, header.shape, header.dtype, header.fortran)

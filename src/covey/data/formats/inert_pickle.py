"""Reading the pickles of CIFAR's Python version without running anything that they name.

No name is ever imported. The few that NumPy writes for an array are answered with stand-ins that only keep
their arguments, so that not even NumPy sees a file's instructions.
"""

import io
import pickle
from typing import Any

import numpy as np


class _Stored:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _latin1_bytes(text: str, encoding: str) -> bytes:
    return text.encode("latin-1")


_STAND_INS = {
    ("numpy", "ndarray"): _Stored,
    ("numpy", "dtype"): _Stored,
    ("numpy.core.multiarray", "_reconstruct"): _Stored,
    ("numpy._core.multiarray", "_reconstruct"): _Stored,
    ("numpy.core.numeric", "_frombuffer"): _Stored,
    ("numpy._core.numeric", "_frombuffer"): _Stored,
    ("_codecs", "encode"): _latin1_bytes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _STAND_INS:
            raise pickle.UnpicklingError(f"refused to load {module}.{name}, which is not plain data")
        return _STAND_INS[module, name]


def read_dictionary(content: bytes) -> dict[str, Any]:
    """A pickled dictionary of lists, text and uint8 arrays, written by Python 2 or 3."""
    stored = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    return {_plain(key): _plain(value) for key, value in stored.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if not isinstance(value, _Stored):
        return value
    if value.state is None:
        buffer, dtype, shape, order = value.arguments
        by_column = order == "F"
    else:
        _, shape, dtype, by_column, buffer = value.state
    if _plain(dtype.arguments[0]) != "u1":
        raise ValueError("an array is not of 8-bit pixels")
    return np.frombuffer(buffer, np.uint8).reshape(shape, order="F" if by_column else "C")

"""The bytes of a message.

    magic "CVY", version (1 byte), kind (1 byte), table length (uint32), the message's numbers,
    a JSON table {field: {tensor: [[type, *shape], ...]}}, then each array in the table's order.

All is little-endian. An array starts at a multiple of its item size. The numbers have a fixed width, so
that a message's length, and with it the simulated clock, does not depend on the digits of a loss.
"""

import dataclasses
import json
import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from covey.core.examples import Array
from covey.core.messages import Fields, InvalidMessage, Reply, Task
from covey.core.schema import dtype_named

VERSION = 1
_MAGIC = b"CVY"
_LONGEST_TABLE = 1 << 23  # enough for 100,000 tensors, and it bounds what parsing allocates
_PREFIX = struct.Struct("<3sBBI")
_TYPE_NAMES = {
    "f8": "float64", "f4": "float32", "f2": "float16", "bf2": "bfloat16", "b1": "bool",
    "i8": "int64", "i4": "int32", "i2": "int16", "i1": "int8",
    "u8": "uint64", "u4": "uint32", "u2": "uint16", "u1": "uint8",
}  # fmt: skip
_TYPES = {code: dtype_named(name) for code, name in _TYPE_NAMES.items()}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
_KINDS: tuple[type[Task | Reply], ...] = (Task, Reply)
_NUMBERS = {kind: [f for f in dataclasses.fields(kind) if f.type in (int, float)] for kind in _KINDS}
_LAYOUTS = {
    kind: struct.Struct("<" + "".join("q" if f.type is int else "d" for f in numbers))
    for kind, numbers in _NUMBERS.items()
}


def length(message: Task | Reply) -> int:
    """`len(encode(message))`, without copying any array."""
    total = _PREFIX.size + _LAYOUTS[type(message)].size + len(_table(message.fields))
    for array in _arrays(message.fields):
        total += -total % array.itemsize + array.nbytes
    return total


def encode(message: Task | Reply) -> bytes:
    return b"".join(pieces(message))


def pieces(message: Task | Reply) -> Iterator[memoryview]:
    """The encoding in order, as windows on the message's own arrays."""
    kind, table = type(message), _table(message.fields)
    head = _PREFIX.pack(_MAGIC, VERSION, _KINDS.index(kind), len(table))
    head += _LAYOUTS[kind].pack(*(getattr(message, number.name) for number in _NUMBERS[kind])) + table
    yield memoryview(head)
    total = len(head)
    for array in _arrays(message.fields):
        yield memoryview(bytes(-total % array.itemsize))
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        total += -total % array.itemsize + array.nbytes


def decode(encoded: bytes | memoryview) -> Task | Reply:
    """The message, with arrays that are read-only views of `encoded`."""
    try:
        return _decode(encoded)
    except (struct.error, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise InvalidMessage(f"the message is malformed ({error})") from error
    except RecursionError as error:
        raise InvalidMessage("the message's table is nested too deeply") from error


def _decode(encoded: bytes | memoryview) -> Task | Reply:
    magic, version, kind_number, table_length = _PREFIX.unpack_from(encoded)
    if magic != _MAGIC:
        raise InvalidMessage("this is not a Covey message")
    if version != VERSION:
        raise InvalidMessage(f"the message has format {version}, and this Covey reads format {VERSION}")
    if table_length > _LONGEST_TABLE:
        raise InvalidMessage(f"the message's table has {table_length} bytes")
    kind = _KINDS[kind_number]
    numbers = _LAYOUTS[kind].unpack_from(encoded, _PREFIX.size)
    start = _PREFIX.size + _LAYOUTS[kind].size
    offset = start + table_length

    def read(code: str, *shape: int) -> Array:
        nonlocal offset
        if not all(type(extent) is int and extent >= 0 for extent in shape):
            raise InvalidMessage(f"{shape} is not a shape")
        dtype = _TYPES[code]
        offset += -offset % dtype.itemsize
        array = np.frombuffer(encoded, dtype, math.prod(shape), offset).reshape(shape)
        offset += array.nbytes
        return array

    fields = {
        field: {name: tuple(read(*entry) for entry in entries) for name, entries in tensors.items()}
        for field, tensors in json.loads(bytes(encoded[start:offset])).items()
    }
    if offset != len(encoded):
        raise InvalidMessage(f"the message has {len(encoded)} bytes, and its table describes {offset}")
    values: list[Any] = [*numbers, fields]
    message: Task | Reply = kind(*values)
    return message


def _table(fields: Fields) -> bytes:
    table = {
        field: {name: [(_CODES[a.dtype], *a.shape) for a in payload] for name, payload in tensors.items()}
        for field, tensors in fields.items()
    }
    return json.dumps(table, separators=(",", ":")).encode()


def _arrays(fields: Fields) -> Iterator[Array]:
    return (array for tensors in fields.values() for payload in tensors.values() for array in payload)

"""A sorted set of positions, in a number of bytes that its size alone decides.

Elias and Fano's code keeps each position's low bits as they are, and its high bits as gaps in unary. For k
of n that is about 2 + log₂(n/k) bits each, within a bit of the least possible. A dense set is a bitmap.
"""

import numpy as np

from covey.core.examples import Array
from covey.core.messages import InvalidMessage


def _bytes(bits: int) -> int:
    return -(-bits // 8)


def _layout(size: int, count: int) -> tuple[int, int]:
    """The low bits of each position, or 0 for a bitmap, and the length in bits of the rest."""
    low = (size // max(count, 1)).bit_length() - 1
    high = count + (size >> max(low, 0))
    return (low, high) if low > 0 and low * _bytes(count) + _bytes(high) < _bytes(size) else (0, size)


def encoded_length(size: int, count: int) -> int:
    low, high = _layout(size, count)
    return low * _bytes(count) + _bytes(high)


def encode(positions: Array, size: int) -> Array:
    low, high = _layout(size, len(positions))
    marks = np.zeros(high, bool)
    marks[(positions >> low) + np.arange(len(positions)) if low else positions] = True
    planes = [(positions & (1 << bit)) != 0 for bit in range(low)]
    return np.concatenate([np.packbits(bits) for bits in (*planes, marks)])


def decode(encoded: Array, size: int, count: int) -> Array:
    low, high = _layout(size, count)
    planes, marks = np.split(encoded, [low * _bytes(count)])
    positions = np.flatnonzero(np.unpackbits(marks, count=high).view(bool))
    if len(positions) != count:
        raise InvalidMessage(f"has {len(positions)} indices for {count} values")
    if low:
        positions -= np.arange(count)
        for plane in planes.reshape(low, -1)[::-1]:
            positions <<= 1
            positions |= np.unpackbits(plane, count=count)
        if count and (positions[-1] >= size or (positions[1:] <= positions[:-1]).any()):
            raise InvalidMessage("has indices that repeat or lie outside it")
    return positions

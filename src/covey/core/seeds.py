"""Every random stream derives from the run's seed, a purpose and a position, and so keeps no state."""

import hashlib

import numpy as np


def derive(seed: int, purpose: str, *position: int) -> int:
    """A 63-bit seed for one purpose at one position, such as (client, task)."""
    key = ":".join([str(int(seed)), purpose, *(str(int(index)) for index in position)])
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little") >> 1


def stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(derive(seed, purpose, *position)))


def uniform(seed: int, purpose: str, *position: int) -> float:
    """One draw from [0, 1), far cheaper than starting a stream."""
    return (derive(seed, purpose, *position) >> 10) / 2**53

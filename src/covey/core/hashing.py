"""Count sketches of a weight's rows.

A sketch H has one ±1 in each column: row i of the weight goes to bucket h(i) with sign σᵢ. D = HHᵀ is the
diagonal of bucket sizes. Several sketches of one weight are stacked along the first axis.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from covey.core.examples import Array


@dataclass(frozen=True, eq=False)
class Hashing:
    buckets: Array  # (sketches, rows of the weight): each row's place in the stack
    signs: Array
    size: int  # of the stack

    @classmethod
    def drawn(cls, seed: int, rows: int, buckets: int, sketches: int) -> "Hashing":
        # Raw bits, because NumPy may change how it makes integers from them, and both ends must agree.
        bits = np.random.PCG64(seed).random_raw((sketches, rows))
        places = ((bits >> 1) % buckets).astype(np.int64) + buckets * np.arange(sketches)[:, None]
        return cls(places, (bits & 1).astype(np.int8) * 2 - 1, buckets * sketches)

    def orthonormal(self) -> "Hashing":
        """With each row of H at unit length, so that HᵀH is a projection and lengthens nothing."""
        return replace(self, signs=self.signs / np.sqrt(self.loads[self.buckets]))

    @cached_property
    def loads(self) -> Array:
        """D, with 1 for an empty bucket, whose row is zero and gets no gradient."""
        squares = np.bincount(self.buckets.ravel(), np.square(self.signs).ravel(), self.size)
        return squares.round().clip(1).astype(np.float32)

    @cached_property
    def spans(self) -> Array:
        """How far a row of HW moves when each of its weights moves by 1, as under Adam."""
        sizes = np.bincount(self.buckets.ravel(), np.abs(self.signs).ravel(), self.size)
        return sizes.clip(1).astype(np.float32)

    def sketch(self, full: Array) -> Array:
        """HW"""
        result = np.zeros((self.size, *full.shape[1:]), full.dtype)
        places, signs = self.buckets.ravel(), self.signs.ravel()
        waiting = np.arange(places.size)
        while waiting.size:  # each pass adds one row to every bucket that has any left
            first = np.unique(places[waiting], return_index=True)[1]
            taken, waiting = waiting[first], np.delete(waiting, first)
            result[places[taken]] += full[taken % len(full)] * by_row(signs[taken], full)
        return result

    def expand(self, stack: Array) -> Array:
        """HᵀS, summed over the sketches."""
        estimates = (stack[b] * by_row(s, stack) for b, s in zip(self.buckets, self.signs, strict=True))
        return np.asarray(sum(estimates, next(estimates)))

    def estimate(self, stack: Array) -> Array:
        """The dense weight that a layer with these sketches acts as: exactly, for one sketch or two."""
        return self.expand(stack) / len(self.buckets)


def by_row(values: Array, like: Array) -> Array:
    return values.reshape(-1, *[1] * (like.ndim - 1))

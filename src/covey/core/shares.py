"""Shares of a count, taken as the decimals that were typed.

In floating point, 100 × 0.29 is below 29, and 100 × 0.07 is above 7.
"""

import math
from fractions import Fraction


def exact(share: float) -> Fraction:
    return Fraction(str(share))


def floor_share(count: int, share: float) -> int:
    return math.floor(count * exact(share))


def ceil_share(count: int, share: float) -> int:
    return math.ceil(count * exact(share))

"""A new method in one file: one bit for each uploaded value (Karimireddy et al., ICML 2019).

covey run --algorithm examples/sign_sgd.py:sign_sgd
covey run --algorithm fedbuff+examples/sign_sgd.py:sign_sgd
"""

import math

import numpy as np

from covey import Plan
from covey.parts import Rounds
from covey.slots import Codec, expect


class Signs(Codec):
    """Each value's sign, times the tensor's mean magnitude."""

    def encode(self, values, dtype, seed):
        magnitude = np.abs(values).sum() / max(values.size, 1)
        return np.packbits(values.ravel() > 0), np.array(magnitude, np.float32)

    def decode(self, payload, shape, dtype):
        size = math.prod(shape)
        expect(payload, ((math.ceil(size / 8),), np.uint8), ((), np.float32))
        bits, magnitude = payload
        return np.where(np.unpackbits(bits, count=size), magnitude, -magnitude).reshape(shape)


def sign_sgd(local, *, per_round, feedback: bool = True):
    return Plan(Rounds(per_round), local, uplink=Signs(), error_feedback=feedback)

"""Optimizers take the server's step along the merged direction."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from covey.core.examples import Array
from covey.core.schema import Tensors
from covey.core.slots.part import Part
from covey.errors import require


@dataclass(frozen=True)
class Optimizer(Part, ABC):
    lr: float = 1.0

    def __post_init__(self) -> None:
        require(0 <= self.lr < math.inf, f"server_lr cannot be {self.lr}; it must be 0 or more.")

    @abstractmethod
    def move(self, direction: Array, state: Tensors) -> tuple[Array, Tensors]:
        """One tensor's movement, and its next state, which starts empty.

        `direction` may be overwritten or returned. `state` must not be written to, nor share memory
        with the movement.
        """


@dataclass(frozen=True)
class Sgd(Optimizer):
    """x ← x + lr·Δ"""

    def move(self, direction: Array, state: Tensors) -> tuple[Array, Tensors]:
        if self.lr != 1:
            direction *= self.lr
        return direction, state

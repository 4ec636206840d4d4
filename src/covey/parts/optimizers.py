"""Server optimisers with state. Δ is the merged direction."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from covey.core.examples import Array
from covey.core.schema import Tensors
from covey.core.slots.optimizer import Optimizer
from covey.errors import require
from covey.parts.ranking import largest


def _require_decay(name: str, value: float) -> None:
    require(0 <= value < 1, f"{name} must be at least 0 and below 1, not {value}.")


@dataclass(frozen=True)
class Momentum(Optimizer):
    """v ← β·v + Δ; x ← x + lr·v (Hsu et al., 2019)."""

    momentum: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_decay("server_momentum", self.momentum)

    def move(self, direction: Array, state: Tensors) -> tuple[Array, Tensors]:
        velocity = np.asarray(self.momentum * state.get("velocity", 0) + direction)
        return self.lr * velocity, {"velocity": velocity}


@dataclass(frozen=True)
class TopKMomentum(Momentum):
    """v ← β·v + Δ; e ← e + lr·v; the largest `fraction` of each tensor's e moves the model and leaves e."""

    fraction: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.fraction <= 1, f"server_topk is above 0 and at most 1, not {self.fraction}.")

    def move(self, direction: Array, state: Tensors) -> tuple[Array, Tensors]:
        wanted, kept = super().move(direction, state)
        owed = np.asarray(wanted + state.get("error", 0))
        chosen = largest(owed, self.fraction)
        return np.where(chosen, owed, 0), kept | {"error": np.where(chosen, 0, owed)}


@dataclass(frozen=True)
class _Adaptive(Optimizer):
    """m ← β₁·m + (1 − β₁)·Δ; x ← x + lr·m / (√v + τ) (Reddi et al., ICLR 2021).

    As there, v starts at τ², and there is no bias correction.
    """

    lr: float = 0.01
    beta1: float = 0.9
    tau: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_decay("beta1", self.beta1)
        require(self.tau > 0, f"tau must be above 0, not {self.tau}.")

    @abstractmethod
    def _second_moment(self, old: Array | float, squared: Array) -> Array: ...

    def move(self, direction: Array, state: Tensors) -> tuple[Array, Tensors]:
        first = np.asarray(self.beta1 * state.get("first", 0) + (1 - self.beta1) * direction)
        second = np.asarray(self._second_moment(state.get("second", self.tau**2), direction * direction))
        return self.lr * first / (np.sqrt(second) + self.tau), {"first": first, "second": second}


@dataclass(frozen=True)
class Adagrad(_Adaptive):
    """v ← v + Δ²"""

    beta1: float = 0.0

    def _second_moment(self, old: Array | float, squared: Array) -> Array:
        return old + squared


@dataclass(frozen=True)
class Adam(_Adaptive):
    """v ← β₂·v + (1 − β₂)·Δ²"""

    beta2: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_decay("beta2", self.beta2)

    def _second_moment(self, old: Array | float, squared: Array) -> Array:
        return self.beta2 * old + (1 - self.beta2) * squared


@dataclass(frozen=True)
class Yogi(Adam):
    """v ← v − (1 − β₂)·Δ²·sign(v − Δ²)"""

    def _second_moment(self, old: Array | float, squared: Array) -> Array:
        return np.asarray(old - (1 - self.beta2) * squared * np.sign(old - squared))

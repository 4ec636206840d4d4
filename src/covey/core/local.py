"""How a client trains."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from covey.core.rates import LrSchedule
from covey.errors import require, unknown

Loss = Literal["cross-entropy", "binary-cross-entropy", "squared-error"]
OwnLoss = Callable[[Any, Any], Any]  # from what the model returns and the targets, a batch's mean loss
LocalOptimizer = Literal["sgd", "adam"]
Validation = Literal["off", "fallback", "best"]


@dataclass(frozen=True, kw_only=True)
class Local:
    """Local work, in `steps` if given and in `epochs` otherwise.

    Each step clips the loss's gradient to norm `clip`, adds the rules' terms and weight decay, and then
    applies momentum or Adam. Under Adam, `momentum` is the first moment's decay, 0.9 if left at 0.
    """

    lr: float = 0.05
    epochs: int = 1
    steps: int | None = None
    batch_size: int = 32
    optimizer: LocalOptimizer = "sgd"
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    clip: float | None = None
    keep_optimizer: bool = False
    lr_schedule: LrSchedule = field(default_factory=LrSchedule)
    loss: Loss | OwnLoss = "cross-entropy"
    crop: int = 0  # pixels of zero padding for a random crop
    flip: bool = False
    mean: tuple[float, ...] = ()  # one for all channels, or one each
    std: tuple[float, ...] = ()
    log_batches: bool = False
    test_locally: bool = False  # whether to score the trained model on the held-out data
    # Whether to validate after each epoch, and send the best one: if the last diverged, or always.
    validate_locally: Validation = "off"

    def __post_init__(self) -> None:
        for name, choices in (
            ("optimizer", LocalOptimizer),
            ("loss", Loss),
            ("validate_locally", Validation),
        ):
            if getattr(self, name) not in get_args(choices) and not (name == "loss" and callable(self.loss)):
                raise unknown(name, str(getattr(self, name)), get_args(choices))
        require(0 < self.lr < math.inf, f"lr must be above 0, not {self.lr}.")
        require(self.epochs >= 1, f"Local epochs must be at least 1, not {self.epochs}.")
        require(self.steps is None or self.steps >= 1, f"Local steps must be at least 1, not {self.steps}.")
        require(self.batch_size >= 1, f"batch_size must be at least 1, not {self.batch_size}.")
        require(0 <= self.momentum < 1, f"momentum must be at least 0 and below 1, not {self.momentum}.")
        require(self.weight_decay >= 0, f"weight_decay cannot be negative, as {self.weight_decay} is.")
        require(self.clip is None or self.clip > 0, f"clip must be above 0, not {self.clip}.")
        require(self.crop >= 0, f"crop cannot be negative, as {self.crop} is.")
        require(all(value > 0 for value in self.std), f"Every std must be above 0, unlike {self.std}.")
        require(
            not self.nesterov or (self.optimizer == "sgd" and self.momentum > 0),
            "nesterov needs the sgd optimizer and a momentum above 0, such as 0.9.",
        )

    def reach(self, steps: int, momentum: float | None = None) -> float:
        """How far that many steps go on a constant unit gradient, in learning rates, from a fresh start."""
        momentum = self.momentum if momentum is None else momentum
        if self.optimizer == "adam" or not momentum:
            return float(steps)
        lag = momentum ** (2 if self.nesterov else 1) * (1 - momentum**steps) / (1 - momentum)
        return float((steps - lag) / (1 - momentum))

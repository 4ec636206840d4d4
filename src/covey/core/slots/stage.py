"""Stages are one-off exchanges with the clients, before training begins."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from covey.core.examples import ClientData, Examples
from covey.core.learner import Learner
from covey.core.schema import Schema, Tensors


@dataclass(frozen=True)
class Contribution:
    """A client's part in a stage."""

    sent: Tensors
    kept: Tensors = field(default_factory=dict)
    steps: int = 0
    loss: float = np.nan
    operations: float = 0.0


@dataclass(frozen=True)
class Conclusion:
    # By client. A gift travels with the client's training tasks until one is accepted, and is then kept.
    gifts: dict[int, Tensors]
    observations: dict[str, float]
    notice: str


@dataclass(frozen=True)
class Stage(ABC):
    name: ClassVar[str]

    @abstractmethod
    def check(self, schema: Schema) -> None:
        """Raises InputError if the stage cannot work with this model or data."""

    @abstractmethod
    def contribute(self, data: ClientData, learner: Learner, seed: int) -> Contribution:
        """At each client."""

    @abstractmethod
    def validate(self, schema: Schema, examples: int, sent: Tensors) -> None:
        """At the server: raises InvalidMessage unless a client with that many examples could send this."""

    @abstractmethod
    def conclude(self, sent: list[Tensors], clients: list[int], rng: np.random.Generator) -> Conclusion:
        """`sent` is in the order of its senders. `clients` lists all, also those who sent nothing."""

    def training_examples(self, examples: Examples, kept: Tensors) -> Examples:
        """At the client, in each training task."""
        return examples

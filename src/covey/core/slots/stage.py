"""Stages are one-off exchanges with the clients, before training begins."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from covey.core.aids import Aids
from covey.core.examples import ClientData, Examples
from covey.core.learner import Learner
from covey.core.local import Local
from covey.core.schema import Schema, Tensors
from covey.core.slots.part import Part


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
    # Entries to replace in the model, and in the view's state.
    model: Tensors = field(default_factory=dict)
    view: Tensors = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    """What a stage has at a client."""

    schema: Schema
    local: Local
    data: ClientData
    learner: Learner
    seed: int
    received: Tensors


@dataclass(frozen=True)
class Gathering:
    """What a stage has at the server, once the answers are in."""

    schema: Schema
    sent: list[Tensors]  # in the order of the senders
    clients: list[int]  # all of them, also those who sent nothing
    rng: np.random.Generator
    model: Tensors
    view: Tensors  # the view's state


@dataclass(frozen=True)
class Stage(Part, ABC):
    name: ClassVar[str]
    clients: ClassVar[int | None] = None  # how many answers it needs, if not one from each

    def disclosure(self) -> str | None:
        """What leaves a client besides a model's change, which a real site must agree to."""
        return f"whatever the {self.name} stage sends"

    def most_bytes(self, schema: Schema, examples: int) -> int:
        """Of the arrays that a client with that many examples may send, beyond a few models' worth."""
        return 0

    def check_model(self, schema: Schema) -> None:
        """Raises InputError if the stage cannot work with this model or data."""

    def brief(self, schema: Schema, model: Tensors, view: Tensors, aids: Aids) -> Tensors:
        """What its tasks carry."""
        return {}

    @abstractmethod
    def contribute(self, call: Call) -> Contribution: ...

    @abstractmethod
    def validate(self, schema: Schema, examples: int, sent: Tensors) -> None:
        """At the server: raises InvalidMessage unless a client with that many examples could send this."""

    @abstractmethod
    def conclude(self, gathering: Gathering) -> Conclusion: ...

    def training_examples(self, examples: Examples, kept: Tensors) -> Examples:
        """At the client, in each training task."""
        return examples

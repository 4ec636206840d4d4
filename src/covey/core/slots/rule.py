"""Rules change local training, and declare the side data that they need for it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from covey.core.learner import Adjustments
from covey.core.local import Local
from covey.core.schema import Schema, Tensors


class Reduction(Enum):
    COHORT_MEAN = auto()  # over this step's replies
    # Over all clients, never discounted for staleness or coverage. Each client remembers the sum of its
    # accepted reports as the server decoded them, so the server's running total is the mean of the memories.
    POPULATION_MEAN = auto()
    SUM = auto()


@dataclass(frozen=True)
class SideData:
    """Values shaped like some of the model's tensors, which the plan's view cuts and its codecs encode."""

    tensors: tuple[str, ...]
    reduction: Reduction
    sent_down: bool = False  # whether tasks carry the rule's server state


@dataclass(frozen=True)
class Briefing:
    """What a rule knows at the client, in the coordinates of the client's model."""

    local: Local
    lr: float
    steps: int
    received: Tensors  # the server's state for this rule
    memory: Tensors  # the client's own, under a population mean


@dataclass(frozen=True)
class Rule(ABC):
    name: ClassVar[str]

    def side_data(self, schema: Schema) -> SideData | None:
        return None

    @abstractmethod
    def adjust(self, briefing: Briefing, adjustments: Adjustments) -> None:
        """At the client, before training."""

    def report(self, briefing: Briefing, change: Tensors) -> Tensors:
        """At the client, after training: the side data to send."""
        return {}

    def absorb(self, state: Tensors, reduced: Tensors) -> Tensors:
        """At the server's step: the next state. It starts as zeros and, by default, sums the reports."""
        return {name: values + reduced[name] if name in reduced else values for name, values in state.items()}

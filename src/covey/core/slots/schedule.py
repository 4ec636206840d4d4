"""Schedules decide how many clients work, and when the model steps."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from covey.core.slots.part import Part
from covey.errors import require


@dataclass(frozen=True)
class Schedule(Part, ABC):
    """`deadline` is the seconds after which a task is given up."""

    per_round: int
    deadline: float | None = field(default=None, kw_only=True)

    # If so, a step ends the round and every task still out, and replies fold in the order of their tasks.
    synchronous: ClassVar[bool]
    # If so, each client joins a round on a coin of its own, and `per_round` is only the expected number.
    independent: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require(self.per_round >= 1, f"per_round must be at least 1, not {self.per_round}.")
        require(
            self.deadline is None or 0 < self.deadline < math.inf,
            f"deadline must be above 0 seconds, not {self.deadline}.",
        )

    @abstractmethod
    def openings(self, working: int, buffered: int) -> int:
        """How many tasks to start, given the tasks out and the replies accepted since the last step."""

    @abstractmethod
    def ready(self, working: int, buffered: int) -> bool:
        """Whether to step now."""

    @property
    def step_replies(self) -> int:
        """How many replies a step is meant to have."""
        return self.per_round

    @property
    def waits_for_all(self) -> bool:
        """Whether every valid reply is sure to be accepted, whenever it arrives, with no staleness."""
        return False

"""Synchronous rounds, and buffered asynchrony."""

import math
from dataclasses import dataclass

from covey.core.shares import ceil_share
from covey.core.slots.schedule import Schedule
from covey.errors import require


@dataclass(frozen=True)
class Rounds(Schedule):
    """Picks a cohort, waits for it, and steps.

    `over_select` starts that share of extra clients, and the round closes on the first `per_round` valid
    replies. A round in which nobody answers is drawn again.
    """

    over_select: float = 0.0
    synchronous = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.over_select < math.inf, f"over_select must be 0 or more, not {self.over_select}.")

    def openings(self, working: int, buffered: int) -> int:
        if working or buffered:
            return 0
        return self.per_round + ceil_share(self.per_round, self.over_select)

    def ready(self, working: int, buffered: int) -> bool:
        return buffered >= self.per_round or (buffered > 0 and not working)

    @property
    def waits_for_all(self) -> bool:
        return self.deadline is None and not self.over_select


@dataclass(frozen=True)
class Poisson(Schedule):
    """Rounds in which each client takes part with chance per_round / clients, on a coin of its own.

    This is the sampling that a privacy accountant can credit.
    """

    synchronous = independent = True

    def openings(self, working: int, buffered: int) -> int:
        return 0 if working or buffered else self.per_round

    def ready(self, working: int, buffered: int) -> bool:
        return buffered > 0 and not working

    @property
    def waits_for_all(self) -> bool:
        return self.deadline is None


@dataclass(frozen=True)
class Buffered(Schedule):
    """Keeps `per_round` clients at work, and steps on every `buffer` accepted replies.

    A buffer of 1 is fully asynchronous. A round is `per_round` accepted replies.
    """

    buffer: int = 1
    synchronous = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.buffer >= 1, f"buffer must be at least 1, not {self.buffer}.")

    def openings(self, working: int, buffered: int) -> int:
        return self.per_round - working

    def ready(self, working: int, buffered: int) -> bool:
        return buffered >= self.buffer

    @property
    def step_replies(self) -> int:
        return self.buffer

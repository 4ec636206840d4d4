"""Changes to local training."""

import math
from dataclasses import dataclass

from covey.core.learner import Adjustments
from covey.core.slots.rule import Briefing, Rule
from covey.errors import require


@dataclass(frozen=True)
class Proximal(Rule):
    """Adds μ·(y − x) to each gradient, where x is the received model (Li et al., MLSys 2020)."""

    mu: float = 0.01
    name = "proximal"

    def __post_init__(self) -> None:
        require(0 <= self.mu < math.inf, f"mu must be 0 or more, not {self.mu}.")

    def adjust(self, briefing: Briefing, adjustments: Adjustments) -> None:
        adjustments.pull += self.mu

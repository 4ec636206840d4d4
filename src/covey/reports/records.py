"""Events as the charts read them."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

Event = Mapping[str, Any]

PHASES = ("download", "compute", "upload", "waiting", "server")
SCORES = ("loss", "accuracy", "held_out_loss", "held_out_accuracy", "trained_loss", "trained_accuracy")

_NUMBERS = (float, int)


class Task(NamedTuple):
    client: int
    name: str
    round: int
    status: str
    reason: str
    start: float
    phases: tuple[float, ...]
    scores: tuple[float | None, ...]

    @classmethod
    def of(cls, event: Event) -> "Task":
        return cls(
            client=int(event["client"]),
            name=sys.intern(str(event.get("name", event["client"]))),
            round=int(event.get("round") or 0),
            status=sys.intern(str(event["status"])),
            reason=str(event.get("reason") or ""),
            start=amount(event, "start"),
            phases=tuple([amount(event, phase) for phase in PHASES]),
            scores=tuple([finite(event[score]) if score in event else None for score in SCORES]),
        )

    @property
    def compute(self) -> float:
        return self.phases[1]

    @property
    def network(self) -> float:
        return self.phases[0] + self.phases[2]

    @property
    def arrival(self) -> float:
        return self.start + self.compute + self.network

    @property
    def end(self) -> float:
        return self.start + sum(self.phases)


def finite(value: object) -> float | None:
    """`value` if it is a finite number. A diverged run logs NaN, which JSON cannot carry."""
    return value if isinstance(value, _NUMBERS) and math.isfinite(value) else None


def amount(event: Event, field: str) -> float:
    value = event.get(field)
    return value if isinstance(value, _NUMBERS) and math.isfinite(value) else 0.0

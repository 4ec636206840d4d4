"""The numbers that trackers get from the events, under the same names in each."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from covey.reports.records import PHASES, SCORES, finite
from covey.runs.log import Record

MAX_SITES = 32  # beyond which a chart for each would bury the rest

_EVALUATION = {
    "loss": "test/loss",
    "accuracy": "test/accuracy",
    "held_out_loss": "held_out/loss",
    "held_out_accuracy": "held_out/accuracy",
}
_ROUND = {
    "train_loss": "train/loss",
    "train_accuracy": "train/accuracy",
    "bytes_up": "bytes/up",
    "bytes_down": "bytes/down",
    "time": "time/clock",
    "wall_seconds": "time/round_wall",
}


class Scalar(NamedTuple):
    name: str
    step: int  # the round
    value: float


class Scalars:
    def __init__(self) -> None:
        self._by_site = False
        self._statuses: Counter[str] = Counter()
        self._labels: dict[int, str] = {}
        # Of the round in progress.
        self._accepted = 0
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._latest: dict[str, object] = {}

    def of(self, event: Record) -> list[Scalar]:
        step = event.get("round") or 0
        return [
            Scalar(name, step, number)
            for name, value in self._values(event)
            if (number := finite(value)) is not None
        ]

    def _values(self, event: Record) -> Iterator[tuple[str, object]]:
        match event["event"]:
            case "start":
                self._by_site = event["clients"] <= MAX_SITES
            case "task":
                self._note(event)
            case "evaluation":
                yield from ((name, event.get(field)) for field, name in _EVALUATION.items())
            case "round":
                yield from ((name, event.get(field)) for field, name in _ROUND.items())
                yield from ((f"tasks/{status}", count) for status, count in self._statuses.items())
                if self._accepted:
                    yield from ((f"phases/{p}", s / self._accepted) for p, s in self._seconds.items())
                yield from self._latest.items()
                self._accepted, self._seconds, self._latest = 0, dict.fromkeys(PHASES, 0.0), {}

    def _note(self, task: Record) -> None:
        self._statuses[task["status"]] += 1
        if task["status"] != "accepted":
            return
        self._accepted += 1
        for phase in PHASES:
            self._seconds[phase] += finite(task.get(phase)) or 0.0
        if self._by_site:
            label = self._label(task)
            self._latest |= {f"site_{field}/{label}": task.get(field) for field in SCORES + PHASES}

    def _label(self, task: Record) -> str:
        """MLflow refuses most punctuation, and its file store makes a path of the name."""
        client = task["client"]
        if client not in self._labels:
            label = re.sub(r"[^\w-]", "_", str(task["name"]))[:48] or "_"
            self._labels[client] = f"{label}.{client}" if label in self._labels.values() else label
        return self._labels[client]

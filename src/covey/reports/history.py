"""What the charts know about a run, folded from its events one at a time.

Memory does not grow with the number of events, and a history can be drawn between any two of them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from covey.reports.bounded import Highest, Tally, Thinned

Event = Mapping[str, Any]

PHASES = ("download", "compute", "upload", "waiting", "server")

MAX_CURVE_POINTS = 1000
MAX_OBSERVATIONS = 200
MAX_KEPT_TASKS = 2000
MAX_DISTINCT_TEXTS = 50


class Point(NamedTuple):
    round: int
    time: float
    bytes: float
    value: float


class Task(NamedTuple):
    client: int
    name: str
    round: int
    status: str
    reason: str
    start: float
    phases: tuple[float, ...]

    @property
    def end(self) -> float:
        return self.start + sum(self.phases)


class Observation(NamedTuple):
    number: int  # of the server's step
    values: Mapping[str, Any]


class Curve(Thinned[Point]):
    """One metric over the run. `latest` is None if its last report had no finite value."""

    def __init__(self) -> None:
        super().__init__(MAX_CURVE_POINTS)
        self.latest: float | None = None
        self.highest: Point | None = None

    def record(self, event: Event, field: str) -> None:
        if field not in event:
            return
        self.latest = finite(event[field])
        if self.latest is None:
            return
        traffic = _amount(event, "bytes_up") + _amount(event, "bytes_down")
        point = Point(event.get("round") or 0, _amount(event, "time"), traffic, self.latest)
        self.add(point)
        if self.highest is None or point.value > self.highest.value:
            self.highest = point


class History:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.start: Event = {}
        self.rounds = 0
        self.time = 0.0
        self.bytes_up = 0.0
        self.bytes_down = 0.0
        self.round_wall_seconds = 0.0
        self.curves: defaultdict[str, Curve] = defaultdict(Curve)
        self.statuses: Counter[str] = Counter()
        self.staleness: Counter[int] = Counter()
        self.merges: Counter[int] = Counter()  # by client
        self.reasons: defaultdict[str, Tally] = defaultdict(lambda: Tally(MAX_DISTINCT_TEXTS))
        self.phase_seconds = dict.fromkeys(PHASES, 0.0)
        self.earliest_tasks: Highest[Task] = Highest(MAX_KEPT_TASKS)
        self.latest_tasks: Highest[Task] = Highest(MAX_KEPT_TASKS)
        self.notices = Tally(MAX_DISTINCT_TEXTS)
        self.observations: defaultdict[str, Thinned[Observation]] = defaultdict(
            lambda: Thinned(MAX_OBSERVATIONS)
        )
        for event in events:
            self.add(event)

    @property
    def clock(self) -> str:
        """The word that every time from the events is labelled with."""
        return "simulated" if self.start.get("clock", "simulated") == "simulated" else "wall"

    def add(self, event: Event) -> None:
        match event.get("event"):
            case "start":
                self.start = event
            case "task":
                self._add_task(event)
            case "round":
                self.round_wall_seconds += _amount(event, "wall_seconds")
                self._add_progress(event, "train_loss", "train_accuracy")
            case "evaluation":
                self._add_progress(event, "loss", "accuracy", "held_out_loss", "held_out_accuracy")
            case "observation":
                self.observations[event["name"]].add(Observation(event.get("step") or 0, event["values"]))
            case "notice":
                self.notices.add(str(event.get("message", "")), _amount(event, "time"))

    def _add_progress(self, event: Event, *metrics: str) -> None:
        self.rounds = max(self.rounds, event.get("round") or 0)
        self.time = max(self.time, _amount(event, "time"))
        self.bytes_up = max(self.bytes_up, _amount(event, "bytes_up"))
        self.bytes_down = max(self.bytes_down, _amount(event, "bytes_down"))
        for metric in metrics:
            self.curves[metric].record(event, metric)

    def _add_task(self, event: Event) -> None:
        task = Task(
            client=event["client"],
            name=str(event.get("name", event["client"])),
            round=event.get("round") or 0,
            status=str(event["status"]),
            reason=str(event.get("reason") or ""),
            start=_amount(event, "start"),
            phases=tuple(_amount(event, phase) for phase in PHASES),
        )
        self.statuses[task.status] += 1
        if task.status == "accepted" and event.get("staleness") is not None:
            self.staleness[event["staleness"]] += 1
            self.merges[task.client] += 1
        if task.reason:
            self.reasons[task.status].add(task.reason, task.end)
        for phase, seconds in zip(PHASES, task.phases, strict=True):
            self.phase_seconds[phase] += seconds
        # A round's tasks start together. Breaking the tie by log order would favour the fastest clients.
        self.earliest_tasks.add((-task.start, -task.client), task)
        self.latest_tasks.add((task.start, -task.client), task)


def finite(value: object) -> float | None:
    """`value` if it is a finite number. A diverged run logs NaN, which JSON cannot carry."""
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _amount(event: Event, field: str) -> float:
    return finite(event.get(field)) or 0.0

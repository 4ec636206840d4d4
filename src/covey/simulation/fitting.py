"""A fleet file from the timings of a real run."""

import csv
import io
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from covey.errors import require
from covey.simulation.fleet import MAX_JITTER

_COLUMNS = (
    "client",
    "gflops",
    "download_megabytes_per_s",
    "upload_megabytes_per_s",
    "latency_ms",
    "jitter",
    "failure",
)
# In round trips. A download takes the order, the request and the data; a fleet has one latency for both ways.
_DOWN_TRIPS, _UP_TRIPS = 1.5, 0.5
_SHORTEST = 1e-5
_DEVIATION_PER_MEDIAN_DISTANCE = 1.4826


def fitted_fleet(events: Iterable[Mapping[str, Any]]) -> str:
    """As CSV. Medians, so that a first task's warming up or a restart does not count."""
    done: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
    lost, order = Counter[str](), dict[str, int]()
    for event in events:
        require(
            event.get("clock", "wall") == "wall", "This run is a simulation, whose fleet is known already."
        )
        if event["event"] == "task" and event["round"]:
            lost[event["name"]] += event["status"] == "lost"
            if event["status"] == "accepted":
                order[event["name"]] = event["client"]
                done[event["name"]].append(event)
    require(done, "No site has finished a task yet, so there is nothing to fit.")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for name in sorted(done, key=order.__getitem__):
        figures = (*_device(done[name]), lost[name] / (lost[name] + len(done[name])))
        # With an exponent, no spreadsheet's locale can take a decimal point for a thousands mark.
        writer.writerow([name, *(f"{figure:.4e}" for figure in figures)])
    return text.getvalue()


def _device(tasks: list[Mapping[str, Any]]) -> tuple[float, ...]:
    trip = statistics.median(task["round_trip"] for task in tasks)

    def rates(amount: str, phase: str, trips: float) -> list[float]:
        return [max(task[amount], 1) / max(task[phase] - trips * trip, _SHORTEST) for task in tasks]

    compute = rates("operations", "compute", 0)
    down, up = rates("bytes_down", "download", _DOWN_TRIPS), rates("bytes_up", "upload", _UP_TRIPS)
    totals = [math.log(max(task["download"] + task["compute"] + task["upload"], _SHORTEST)) for task in tasks]
    middle = statistics.median(totals)
    jitter = _DEVIATION_PER_MEDIAN_DISTANCE * statistics.median(abs(total - middle) for total in totals)
    speeds = (statistics.median(series) / unit for series, unit in ((compute, 1e9), (down, 1e6), (up, 1e6)))
    return *speeds, 1e3 * trip * (_DOWN_TRIPS + _UP_TRIPS) / 2, min(jitter, MAX_JITTER)

"""Plans placed by the time and the bytes that they took to a target."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from covey.reports.escaping import plotly_text
from covey.reports.figure import LEGEND_BELOW, Chart, Figure, Trace, axis, colour, compact, series_line
from covey.reports.units import byte_unit, format_bytes, format_seconds, time_unit

_LOG_SCALE_RATIO = 10
_MOST_DIVIDED_DECADES = 4


class Cost(NamedTuple):
    name: str
    seconds: float  # infinite if the median run never got there
    bytes: float
    reliable: bool  # whether every run did


def on_frontier(costs: Sequence[Cost]) -> list[Cost]:
    """The reliable plans that no other beats in both, soonest first."""
    best: list[Cost] = []
    for cost in sorted((cost for cost in costs if cost.reliable), key=lambda c: (c.seconds, c.bytes)):
        if not best or cost.bytes < best[-1].bytes or cost[1:3] == best[-1][1:3]:
            best.append(cost)
    return best


def frontier(costs: Sequence[Cost]) -> Chart | None:
    placed = {index: cost for index, cost in enumerate(costs) if math.isfinite(cost.seconds)}
    if not placed:
        return None
    times, sizes = [cost.seconds for cost in placed.values()], [cost.bytes for cost in placed.values()]
    time, size, best = time_unit(max(times)), byte_unit(max(sizes)), on_frontier(costs)

    def at(points: Sequence[Cost]) -> Trace:
        return {
            "type": "scatter",
            "x": [compact(cost.seconds / time.size) for cost in points],
            "y": [compact(cost.bytes / size.size) for cost in points],
        }

    line = {"color": colour("grey"), "dash": "dot", "shape": "hv"}
    traces = [at(best) | {"mode": "lines", "line": line, "hoverinfo": "skip", "showlegend": False}]
    for index, cost in placed.items():
        name, look = plotly_text(cost.name, 48), series_line(index)
        symbol = ("circle" if look["dash"] == "solid" else "diamond") + ("" if cost.reliable else "-open")
        traces.append(
            at([cost])
            | {
                "mode": "markers+text" if cost in best else "markers",
                "name": name,
                "text": [plotly_text(cost.name, 32)],
                "textposition": "top center",
                "cliponaxis": False,
                "marker": {"size": 12, "color": look["color"], "symbol": symbol},
                "hovertemplate": f"{format_seconds(cost.seconds)}, {format_bytes(cost.bytes)}",
            }
        )
    layout = {
        "height": 420,
        "legend": LEGEND_BELOW,
        "xaxis": _axis(f"Simulated time ({time.symbol})", times),
        "yaxis": _axis(f"Bytes up and down ({size.symbol})", sizes),
    }
    caption = "Medians to the target. The plans that no other beats in both are named, and joined by a line."
    return Chart("Time against bytes", caption, {"Frontier": Figure(traces, layout, _note(costs))}, wide=True)


def _axis(title: str, values: list[float]) -> Trace:
    wide = 0 < _LOG_SCALE_RATIO * min(values) < max(values)
    if not wide:
        return axis(title, rangemode="tozero")
    # Plotly's own ticks between the powers of ten read 2 and 5, whatever their size.
    low, high = (math.floor(math.log10(value)) for value in (min(values), max(values)))
    digits = (1, 2, 5) if high - low < _MOST_DIVIDED_DECADES else (1,)
    ticks = [compact(digit * 10.0**power) for power in range(low, high + 2) for digit in digits]
    return axis(f"{title}, log scale", type="log", tickvals=ticks, ticktext=[f"{tick:,g}" for tick in ticks])


def _note(costs: Sequence[Cost]) -> str:
    absent = [cost.name for cost in costs if not math.isfinite(cost.seconds)]
    sentences = (
        [f"Not shown, since the median run never reached the target: {'; '.join(absent)}."] if absent else []
    )
    if any(math.isfinite(cost.seconds) and not cost.reliable for cost in costs):
        sentences.append("A hollow mark missed it under some seeds, and is kept off the line.")
    return " ".join(sentences)

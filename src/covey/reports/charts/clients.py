"""How the data is spread over the clients.

The label mix is a heat map because no set of colours keeps ten classes apart, let alone a hundred.
"""

from collections.abc import Sequence
from typing import Any

from covey.reports.figure import Chart, Figure, Trace, categories, colour, heat_scale
from covey.reports.history import History

MAX_CLIENTS = 120
MAX_CLASSES = 100
SIZES_HEIGHT = 70
TICKS_HEIGHT = 90


def label_mix(history: History) -> Chart | None:
    start = history.start
    examples = start.get("examples")
    if not examples:
        return None
    clients = _evenly_spaced(len(examples), MAX_CLIENTS)
    names = categories((start.get("names") or range(len(examples)))[client] for client in clients)
    sizes = _size_bars(names, [examples[client] for client in clients])
    note = _clients_note(len(clients), len(examples), start.get("clients") or len(examples))
    layout: dict[str, Any] = {
        "xaxis": {"type": "category", "nticks": 24, "showgrid": False, "showline": False, "ticks": ""},
        "yaxis": {"title": {"text": "Examples"}, "nticks": 3, "fixedrange": True},
        "showlegend": False,
        "bargap": 0.12,
    }
    if not start.get("label_counts"):
        figure = Figure([sizes], layout | {"height": 260}, note)
        return Chart("Examples per client", "How much each client has to train on.", {"": figure}, wide=True)

    counts = [start["label_counts"][client] for client in clients]
    class_names = start.get("classes") or range(len(counts[0]))
    classes = _commonest_classes(counts)
    if len(classes) < len(class_names):
        note = f"{note} Showing the {len(classes)} commonest of {len(class_names):,} classes.".strip()
    mix = _mix_map(names, counts, classes, categories(class_names[index] for index in classes))
    mix_height = min(max(24 * len(classes), 100), 620)
    split = mix_height / (mix_height + SIZES_HEIGHT)
    mix["colorbar"] |= {"len": split - 0.02, "y": 0, "yanchor": "bottom"}
    layout |= {
        "height": mix_height + SIZES_HEIGHT + TICKS_HEIGHT,
        "xaxis": layout["xaxis"] | {"anchor": "y2"},
        "yaxis": {"nticks": 3, "fixedrange": True, "domain": [split + 0.01, 1]},
        "yaxis2": {
            "type": "category",
            "autorange": "reversed",
            "showgrid": False,
            "domain": [0, split - 0.02],
        },
    }
    caption = "Each column is a client: its number of examples on top, and each class's share of them below."
    return Chart("Label mix", caption, {"": Figure([sizes, mix], layout, note)}, wide=True)


def _evenly_spaced(count: int, limit: int) -> Sequence[int]:
    if count <= limit:
        return range(count)
    return [round(step * (count - 1) / (limit - 1)) for step in range(limit)]


def _clients_note(shown: int, logged: int, total: int) -> str:
    if shown >= total:
        return ""
    among = f" among the first {logged:,}" if logged < total else ""
    return f"Showing {shown} of {total:,} clients, evenly spaced{among}."


def _commonest_classes(counts: list[list[int]]) -> list[int]:
    totals = [sum(column) for column in zip(*counts, strict=True)]
    return sorted(sorted(range(len(totals)), key=lambda index: -totals[index])[:MAX_CLASSES])


def _size_bars(names: list[str], examples: list[int]) -> Trace:
    return {
        "type": "bar",
        "x": names,
        "y": examples,
        "marker": {"color": colour("grey")},
        "hovertemplate": "<b>%{x}</b><br>%{y:,} examples<extra></extra>",
    }


def _mix_map(names: list[str], counts: list[list[int]], classes: list[int], labels: list[str]) -> Trace:
    totals = [sum(row) or 1 for row in counts]
    gap = 2 if max(len(names), len(classes)) <= 40 else 0
    return {
        "type": "heatmap",
        "yaxis": "y2",
        "x": names,
        "y": labels,
        "z": [
            [round(row[index] / total, 4) for row, total in zip(counts, totals, strict=True)]
            for index in classes
        ],
        "customdata": [[row[index] for row in counts] for index in classes],
        "hovertemplate": "<b>%{x}</b><br>%{y}: %{customdata:,} examples (%{z:.1%})<extra></extra>",
        "zmin": 0,  # Otherwise an even split would be stretched to look uneven.
        "xgap": gap,
        "ygap": gap,
        "colorscale": heat_scale(),
        "colorbar": {"tickformat": ".1~%", "thickness": 8, "outlinewidth": 0, "xpad": 4, "ypad": 0},
    }

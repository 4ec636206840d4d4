"""How many bytes a round moves in each direction."""

from itertools import pairwise

from covey.reports.figure import Chart, Figure, axis, colour, compact, round_axis
from covey.reports.history import History
from covey.reports.units import byte_unit


def traffic(history: History) -> Chart | None:
    # Differences of totals, so that rounds left out of a long run still count in their neighbour's mean.
    rates = [
        (number, (down - down_before) / (number - before), (up - up_before) / (number - before))
        for (before, down_before, up_before), (number, down, up) in pairwise(
            [(0, 0, 0), *history.traffic.items()]
        )
        if number > before
    ]
    if not rates:
        return None
    unit = byte_unit(max(max(rate[1:]) for rate in rates))
    lines = [
        {
            "type": "scatter",
            "mode": "lines" if len(rates) > 1 else "markers",
            "name": name,
            "x": [rate[0] for rate in rates],
            "y": [compact(rate[index] / unit.size) for rate in rates],
            "line": {"color": colour(fill), "dash": dash, "width": 2.5},
            "hovertemplate": f"%{{y:,.3~r}} {unit.symbol}",
        }
        for index, name, fill, dash in ((1, "Down", "sky", "solid"), (2, "Up", "orange", "dot"))
    ]
    layout = {
        "height": 240,
        "xaxis": round_axis(history.rounds),
        "yaxis": axis(unit.symbol, rangemode="tozero"),
        "hovermode": "x unified",
    }
    return Chart("Bytes a round", f"To and from all {history.member}s together.", {"": Figure(lines, layout)})

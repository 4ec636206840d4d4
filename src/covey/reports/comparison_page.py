"""Several plans, each over several seeds, as one offline page."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from covey.reports.cards import card, listing, setting_text, settings_card
from covey.reports.charts.comparison import compared
from covey.reports.charts.frontier import Cost, frontier
from covey.reports.escaping import html_text
from covey.reports.figure import Chart
from covey.reports.headline import Stat
from covey.reports.history import History
from covey.reports.page import render_page
from covey.reports.sections import chart_cards, filled
from covey.reports.units import format_bytes, format_count, format_seconds
from covey.runs.settings import NETWORK, PLACEMENT


class Standing(NamedTuple):
    name: str
    histories: Sequence[History]  # one for each seed
    settings: Mapping[str, Any]
    seconds: float  # medians to the target
    bytes: float
    reliable: bool  # whether every run reached it
    troubles: Sequence[str]


def render_comparison(
    plans: Sequence[Standing],
    table: Sequence[Sequence[str]],
    caption: str,
    measure: str,
    target: float | None,
) -> str:
    """`table` is plain text, with its header first."""
    runs, seeds = {plan.name: plan.histories for plan in plans}, len(plans[0].histories)
    curves = (
        compared(runs, metric, "plan, with a line for each seed", target if metric == measure else None)
        for metric in ("accuracy", "loss")
    )
    costs = [Cost(plan.name, plan.seconds, plan.bytes, plan.reliable) for plan in plans]
    shared, own = _settings(plans)
    sections = {
        "Results": {
            "table": card("Plans", caption, _table(table, numbers=range(1, len(table[0]) - 1)), "wide"),
            "troubles": _troubles_card(plans),
            **chart_cards([frontier(costs)]),
        },
        "Learning": chart_cards(_by_time(chart) for chart in curves if chart),
        "Where the plans differ": {
            "own": card("Settings", "An empty cell is not set.", _table(own), "wide") if len(own) > 1 else ""
        },
        "Common settings": {"shared": settings_card(shared)},
    }
    troubled = sum(len(plan.troubles) for plan in plans)
    return render_page(
        title=f"Comparison of {format_count(len(plans), 'plan')}",
        size=f"{format_count(seeds, 'seed')}, on the same partitions, fleet and starting weights",
        state=f"{format_count(troubled, 'run')} diverged or failed" if troubled else "Finished",
        settled=not troubled,
        stats=_stats([plan for plan in plans if plan.reliable], len(plans)),
        notices="",
        sections=filled(sections),
    )


def _by_time(chart: Chart) -> Chart:
    """Opens on the clock, since plans' rounds differ in length."""
    views = sorted(chart.views.items(), key=lambda view: "time" not in view[0])
    return replace(chart, views=dict(views), wide=True)


def _stats(reliable: Sequence[Standing], plans: int) -> list[Stat]:
    stats = [Stat("Reached the target", f"{len(reliable)} of {plans}", "plans, under every seed")]
    if not reliable:
        return stats
    soonest, lightest = min(reliable, key=lambda p: p.seconds), min(reliable, key=lambda p: p.bytes)
    return [
        Stat("Soonest", format_seconds(soonest.seconds), soonest.name),
        Stat("Fewest bytes", format_bytes(lightest.bytes), lightest.name),
        *stats,
    ]


def _settings(plans: Sequence[Standing]) -> tuple[dict[str, Any], list[list[str]]]:
    """Those that all plans share, and a table of the others."""
    shared, own = {}, [["Setting", *(plan.name for plan in plans)]]
    for name in dict.fromkeys(name for plan in plans for name in plan.settings):
        values = [plan.settings.get(name) for plan in plans]
        if name in ("seed", *PLACEMENT, *NETWORK):
            continue
        if values.count(values[0]) == len(values):
            shared[name] = values[0]
        else:
            own.append([name, *("" if value is None else setting_text(value) for value in values)])
    return shared, own


def _table(table: Sequence[Sequence[str]], numbers: Sequence[int] = ()) -> str:
    def cell(tag: str, place: int, text: str) -> str:
        return f"<{tag}{' class=number' if place in numbers else ''}>{html_text(text, 80)}</{tag}>"

    header, *rows = table
    return listing(
        "".join(cell("th", *pair) for pair in enumerate(header)),
        "".join(
            f"<tr>{''.join(cell('td' if at else 'th', at, text) for at, text in enumerate(row))}</tr>"
            for row in rows
        ),
    )


def _troubles_card(plans: Sequence[Standing]) -> str:
    items = "".join(
        f"<li><span><b>{html_text(plan.name, 80)}</b> {html_text(trouble, 400)}</span></li>"
        for plan in plans
        for trouble in plan.troubles
    )
    return card("Runs that did not end well", "", f"<ul>{items}</ul>", "problems wide") if items else ""

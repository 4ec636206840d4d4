"""Several runs' curves in one chart."""

from collections.abc import Mapping

from covey.reports.charts.learning import MAX_MARKED_POINTS, SOURCES, metric_axis, progress_measures
from covey.reports.escaping import plotly_text
from covey.reports.figure import Chart, Figure, compact, series_line
from covey.reports.history import History, Point


def compared(runs: Mapping[str, History], metric: str) -> Chart | None:
    """Of at most `MAX_SERIES` runs. Each keeps its colour, even while another has nothing to show."""
    curves = {
        index: (name, *found)
        for index, (name, history) in enumerate(runs.items())
        if (found := _most_telling(history, metric))
    }
    if not curves:
        return None
    sources = {source for _, source, _ in curves.values()}
    y_axis = metric_axis(metric, [point.value for _, _, points in curves.values() for point in points])
    views = {}
    for progress in progress_measures([runs[name] for name, _, _ in curves.values()]):
        lines = [
            {
                "type": "scatter",
                "mode": "lines+markers" if len(points) <= MAX_MARKED_POINTS // 4 else "lines",
                "name": plotly_text(name, 32) + (f" ({source})" if len(sources) > 1 else ""),
                "x": [progress.position(point) for point in points],
                "y": [compact(point.value) for point in points],
                "line": series_line(index),
                "marker": {"size": 5},
            }
            for index, (name, source, points) in curves.items()
        ]
        layout = {"height": 420, "xaxis": progress.layout, "yaxis": y_axis, "hovermode": "x unified"}
        views[progress.name] = Figure(lines, layout)
    return Chart(metric.capitalize(), f"Of each ticked run, on {' or '.join(sorted(sources))} data.", views)


def _most_telling(history: History, metric: str) -> tuple[str, list[Point]] | None:
    for source in reversed(SOURCES):
        if points := history.curves[source.prefix + metric].items():
            return source.name.lower(), points
    return None

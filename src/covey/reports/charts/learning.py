"""Accuracy and loss against rounds, time and bytes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from covey.reports.figure import Chart, Figure, Trace, axis, colour, compact, hovered_axis, round_axis
from covey.reports.history import Curve, History, Point
from covey.reports.units import byte_unit, time_unit

MAX_MARKED_POINTS = 40
LOG_SCALE_RATIO = 100


class Source(NamedTuple):
    """Whose data a metric was measured on. Dashes tell the lines apart without their colour."""

    prefix: str
    name: str
    colour: str
    dash: str
    width: float


class Progress(NamedTuple):
    """One way to measure how far a run has come."""

    name: str
    layout: dict[str, Any]
    position: Callable[[Point], float]


SOURCES = (
    Source("train_", "Training", "orange", "dot", 1.5),
    Source("held_out_", "Clients' held-out", "green", "dash", 1.75),
    Source("", "Test", "blue", "solid", 2.5),
)


def accuracy(history: History) -> Chart | None:
    curves = _curves(history, "accuracy")
    if not curves:
        return None
    return Chart("Accuracy", _caption(curves), _views(history, curves, metric_axis("accuracy", [])))


def loss(history: History) -> Chart | None:
    curves = _curves(history, "loss")
    if not curves:
        return None
    values = [point.value for curve in curves.values() for point in curve.items()]
    return Chart("Loss", _caption(curves), _views(history, curves, metric_axis("loss", values)))


def metric_axis(metric: str, values: list[float]) -> dict[str, Any]:
    if metric == "accuracy":
        return {"tickformat": ".1~%", "hoverformat": ".2%"}
    wide = values and min(values) > 0 and max(values) > LOG_SCALE_RATIO * min(values)
    return {"hoverformat": ".4~g", "exponentformat": "power"} | (
        axis("Log scale", type="log") if wide else {}
    )


def _curves(history: History, metric: str) -> dict[Source, Curve]:
    curves = {source: history.curves[source.prefix + metric] for source in SOURCES}
    return {source: curve for source, curve in curves.items() if curve.seen}


def _caption(curves: dict[Source, Curve]) -> str:
    if all(source.prefix == "train_" for source in curves):
        return "Of the clients' local training. There is no evaluation to show."
    if any(source.prefix == "train_" for source in curves):
        return "Of the global model, beside the clients' local training."
    return "Of the global model."


def _views(history: History, curves: dict[Source, Curve], y_axis: dict[str, Any]) -> dict[str, Figure]:
    return {
        progress.name: Figure(
            [_line(source, curve.items(), progress) for source, curve in curves.items()],
            {
                "xaxis": progress.layout,
                "yaxis": y_axis,
                "hovermode": "x unified",
                "legend": {"traceorder": "reversed"},
            },
            _note(curves),
        )
        for progress in progress_measures([history])
    }


def progress_measures(histories: list[History]) -> list[Progress]:
    time = time_unit(max(history.time for history in histories))
    size = byte_unit(max(history.bytes_up + history.bytes_down for history in histories))
    clocks = " or ".join(sorted({history.clock for history in histories}))
    clock = f"{clocks.capitalize()} time"
    rounds = max(history.rounds for history in histories)
    return [
        Progress("Rounds", round_axis(rounds), lambda point: point.round),
        Progress(
            clock,
            hovered_axis(f"{clock} ({time.symbol})", f"%{{x:,.2f}} {time.symbol} of {clocks} time"),
            lambda point: compact(point.time / time.size),
        ),
        Progress(
            "Bytes",
            hovered_axis(f"Bytes up and down ({size.symbol})", f"%{{x:,.2f}} {size.symbol}"),
            lambda point: compact(point.bytes / size.size),
        ),
    ]


def _line(source: Source, points: list[Point], progress: Progress) -> Trace:
    # A lone point draws no line, so it needs its marker whatever the series.
    marked = len(points) <= (MAX_MARKED_POINTS if source.dash == "solid" else 1)
    return {
        "type": "scatter",
        "mode": "lines+markers" if marked else "lines",
        "name": source.name,
        "x": [progress.position(point) for point in points],
        "y": [compact(point.value) for point in points],
        "line": {"color": colour(source.colour), "dash": source.dash, "width": source.width},
        "marker": {"size": 5},
    }


def _note(curves: dict[Source, Curve]) -> str:
    sentences = [
        f"{source.name}: no finite value after round {curve.items()[-1].round:,}."
        for source, curve in curves.items()
        if curve.latest is None
    ]
    shown = sum(len(curve.items()) for curve in curves.values())
    seen = sum(curve.seen for curve in curves.values())
    if shown < seen:
        sentences.append(f"Showing {shown:,} of {seen:,} points, evenly spaced.")
    return " ".join(sentences)

"""The charts of a run. Each is a function from a `History` to a `Chart`, or to None if it lacks the data."""

from collections.abc import Callable

from covey.reports.charts.clients import label_mix
from covey.reports.charts.density import density
from covey.reports.charts.drift import drift_diversity
from covey.reports.charts.learning import accuracy, loss
from covey.reports.charts.merging import merge_shares, staleness, trained_channels
from covey.reports.charts.pace import phases, stragglers
from covey.reports.charts.site_scores import site_accuracy, site_loss
from covey.reports.charts.timing import time_spent, timeline
from covey.reports.charts.traffic import traffic
from covey.reports.figure import Chart
from covey.reports.history import History

CHARTS: dict[str, list[Callable[[History], Chart | None]]] = {
    "Learning": [accuracy, loss],
    "Sites": [stragglers, phases, site_accuracy, site_loss],
    "Time and traffic": [timeline, time_spent, traffic],
    "Data": [label_mix, drift_diversity],
    "Merging": [staleness, merge_shares, trained_channels, density],
}
"""The page's sections, in order, with the charts of each."""

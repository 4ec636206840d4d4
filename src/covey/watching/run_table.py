"""The table of a folder's runs, with the settings in which they differ."""

from collections import Counter
from collections.abc import Mapping

from covey.reports.cards import card, link, listing, setting_text
from covey.reports.escaping import html_text
from covey.reports.figure import MAX_SERIES
from covey.reports.headline import headline_stats
from covey.watching.library import LiveRun
from covey.watching.status import status_of

_MAX_SETTINGS = 6
_FIGURES = {
    "Accuracy": ("Test accuracy", "Held-out accuracy", "Training accuracy"),
    "Loss": ("Test loss", "Held-out loss", "Training loss"),
    "Rounds": ("Rounds",),
    "Simulated time": ("Simulated time",),
    "Wall time": ("Wall time",),
    "Traffic": ("Traffic",),
    "Privacy": ("Privacy",),
}
# They never change what a run learns.
_INCIDENTAL = {"out", "engine", "workers", "listen", "address", "dashboard", "tensorboard", "mlflow"}


def runs_card(runs: Mapping[str, LiveRun], shown: list[str], total: int) -> str:
    if not runs:
        return ""
    figures = {name: _figures(run) for name, run in runs.items()}
    measures = [heading for heading in _FIGURES if any(heading in row for row in figures.values())]
    settings = _differing(runs)
    head = (
        '<th scope="col">Run</th><th scope="col">State</th>'
        + "".join(f'<th scope="col" class=number>{heading}</th>' for heading in measures)
        + "".join(f'<th scope="col">{html_text(key, 40)}</th>' for key in settings)
    )
    rows = "".join(
        f'<tr><th scope="row">{_tick(name, shown)}{link(name, run=name)}</th><td>{_state(run)}</td>'
        + "".join(f"<td class=number>{figures[name].get(heading, '')}</td>" for heading in measures)
        + "".join(f"<td>{_setting(run, key)}</td>" for key in settings)
        + "</tr>"
        for name, run in runs.items()
    )
    note = f"Showing the newest {len(runs):,} of {total:,}." if total > len(runs) else ""
    body = f'{listing(head, rows)}<p class="note">{note}</p>'
    caption = f"Tick up to {MAX_SERIES} to compare. The last columns are settings in which the runs differ."
    return card("Newest first", caption, body, "wide runs")


def _figures(run: LiveRun) -> dict[str, str]:
    stats = {stat.label: stat for stat in headline_stats(run.history, run.summary)}
    return {
        heading: html_text(stats[label].value) + _source(label)
        for heading, labels in _FIGURES.items()
        for label in labels
        if label in stats and run.history.start
    }


def _source(label: str) -> str:
    source = label.split()[0]
    return f' <span class="quiet">{source.lower()}</span>' if source in ("Held-out", "Training") else ""


def _differing(runs: Mapping[str, LiveRun]) -> list[str]:
    """Those that most runs have come first, since one algorithm's own settings tell the least."""
    given = Counter(key for run in runs.values() for key in run.settings if key not in _INCIDENTAL)
    return [
        key
        for key, _ in given.most_common()
        if len({repr(run.settings.get(key)) for run in runs.values()}) > 1
    ][:_MAX_SETTINGS]


def _setting(run: LiveRun, key: str) -> str:
    return html_text(setting_text(run.settings[key]), 24) if key in run.settings else ""


def _state(run: LiveRun) -> str:
    status, mood = status_of(run)
    return f'<i class="dot {mood}"></i>{html_text(status)}'


def _tick(name: str, shown: list[str]) -> str:
    state = " checked" if name in shown else " disabled" if len(shown) >= MAX_SERIES else ""
    text = html_text(name, len(name))
    return f'<input type="checkbox" value="{text}" aria-label="Compare {text}"{state}>'

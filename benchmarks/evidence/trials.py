"""What the evidence commands share: tuning every method alike, and printing tables."""

import argparse
import math
import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import covey

Settings = dict[str, Any]
Summary = dict[str, Any]

TUNING_SEED = 100
SEEDS = (0, 1, 2)


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("runs", name))
    parser.add_argument("--engine", default="processes")
    return parser


def compared(
    arguments: argparse.Namespace,
    folder: str,
    plans: Mapping[str, Settings],
    seeds: Iterable[int],
    common: Settings,
) -> dict[str, list[Any]]:
    """Each plan's runs, whose `summary` is None if they diverged. The folder gets a table and a report."""
    out, engine = arguments.out / folder, arguments.engine
    runs = covey.compare(plans, seeds=seeds, out=out, engine=engine, progress=False, **common).runs
    for run in (run for own in runs.values() for run in own if run.status == "failed"):
        raise covey.RunError(f"{run.path}: {run.reason}")
    return runs


def cost(summary: Summary | None, figure: str) -> float:
    """What it took to stop at the target, or infinity. A time limit's last evaluation does not count."""
    return summary[figure] if summary and summary["stopped_by"] == "target_accuracy" else math.inf


def tune(
    arguments: argparse.Namespace,
    name: str,
    base: Settings,
    grid: Iterable[Settings],
    figure: str,
    limit: str,
) -> Settings:
    """The choice with the least `figure`. The setting `limit` stops each trial once it is behind the best."""
    best, least = {}, (math.inf, math.inf)
    for choice in grid:
        plan = {spelled(choice): choice | {limit: min(base[limit], least[0])}}
        ((run,),) = compared(arguments, f"tuning {name}", plan, [TUNING_SEED], base).values()
        rank = (cost(run.summary, figure), -run.summary["best_accuracy"] if run.summary else 0)
        print(f"{name}, {spelled(choice)}: {figure} {rank[0]:.0f}, accuracy {-rank[1]:.3f}", flush=True)
        if rank < least:
            best, least = choice, rank
    return best


def tuned_rows(
    arguments: argparse.Namespace,
    base: Settings,
    methods: Mapping[str, Settings],
    grids: Mapping[str, list[Settings]],
    figure: str,
    limit: str,
) -> list[list[str]]:
    """Tunes each method on its grid, and gives its choice, `figure` and megabytes under fresh seeds."""
    choices = {
        name: tune(arguments, name, base | methods[name], grids[name], figure, limit) for name in methods
    }
    plans = {name: methods[name] | choices[name] for name in methods}
    return [
        [
            name,
            spelled(choices[name]),
            figures([cost(run.summary, figure) for run in runs]),
            figures([megabytes(run.summary) for run in runs]),
        ]
        for name, runs in compared(arguments, "tuned", plans, SEEDS, base).items()
    ]


def spelled(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def figures(values: list[float]) -> str:
    """The median, and each seed's value."""
    median, *each = (f"{v:,.0f}" if v < math.inf else "never" for v in (statistics.median(values), *values))
    return f"{median} ({', '.join(each)})"


def megabytes(summary: Summary | None) -> float:
    return (cost(summary, "bytes_up") + cost(summary, "bytes_down")) / 1e6


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")

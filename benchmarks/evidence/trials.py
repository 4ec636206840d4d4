"""Tunes methods alike, and runs each over fresh seeds. Finished runs are reused and broken ones resumed."""

import argparse
import json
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


def trial(folder: Path, engine: str, **settings: Any) -> Summary | None:
    """None if it diverged."""
    summary, diverged = folder / "summary.json", folder / "diverged"
    if not summary.exists() and not diverged.exists():
        try:
            if (folder / "config.toml").exists():
                covey.resume(folder, engine=engine, progress=False)
            else:
                covey.run(out=folder, engine=engine, progress=False, **settings)
        except covey.RunError as error:
            if "diverged" not in str(error):
                raise
            diverged.touch()
    return json.loads(summary.read_text()) if summary.exists() else None


def cost(summary: Summary | None, figure: str) -> float:
    """What it took to reach the target, or infinity."""
    return summary[figure] if summary and summary["stopped_by"] == "target_accuracy" else math.inf


def tune(
    folder: Path, engine: str, base: Settings, grid: Iterable[Settings], figure: str, limit: str
) -> Settings:
    """The choice with the least `figure`. The setting `limit` stops each trial once it is behind the best."""
    best, least = {}, (math.inf, math.inf)
    for choice in grid:
        settings = base | choice | {"seed": TUNING_SEED, limit: min(base[limit], least[0])}
        summary = trial(folder / f"tuning {spelled(choice)}", engine, **settings)
        rank = (cost(summary, figure), -summary["best_accuracy"] if summary else 0)
        print(
            f"{folder.name}, {spelled(choice)}: {figure} {rank[0]:.0f}, accuracy {-rank[1]:.3f}", flush=True
        )
        if rank < least:
            best, least = choice, rank
    return best


def over_seeds(folder: Path, engine: str, settings: Settings) -> list[Summary | None]:
    return [trial(folder / f"seed {seed}", engine, **settings, seed=seed) for seed in SEEDS]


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

"""`loading`: time and memory from CSV to clients' examples, on Linux. `accuracy`: examples/table.py."""

import csv
import multiprocessing
import re
import runpy
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import trials

from covey.data import federate, load

ROWS = (250_000, 500_000, 1_000_000, 2_000_000)
NUMBERS, CATEGORIES, HOSPITALS = 12, 5, 20
SEEDS, REPEATS = 20, 3
_ROWS_AT_ONCE = 50_000


def write(path: Path, rows: int, european: bool = False) -> None:
    """An identifier, a hospital, numbers of which 2% are missing, categories, and a label."""
    rng, (separator, mark) = np.random.default_rng(0), ";," if european else ",."
    numbers = [f"{value:.2f}".replace(".", mark) for value in rng.normal(500, 200, 98_000)] + [""] * 2000
    choices = {
        "hospital": [f"hospital {n}" for n in range(HOSPITALS)],
        **{f"measure {n}": numbers for n in range(NUMBERS)},
        **{f"group {n}": [f"kind {k}" for k in range(3 + 10 * n)] for n in range(CATEGORIES)},
        "outcome": ["ill", "well"],
    }
    columns = [np.array(values, object) for values in choices.values()]
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(["patient id", *choices])
        for start in range(0, rows, _ROWS_AT_ONCE):
            names = [f"P{row:08}" for row in range(start, min(start + _ROWS_AT_ONCE, rows))]
            writer.writerows(zip(names, *(rng.choice(c, len(names)) for c in columns), strict=True))


def measured(path: Path, warm_up: Path) -> tuple[float, float, float]:
    """Wall seconds, processor seconds, and the growth of peak memory in megabytes."""

    def prepare(file: Path) -> None:
        dataset = load(str(file), label="outcome", client_column="hospital")
        federate(dataset, clients=None, partition="column:hospital", seed=0)

    def now() -> np.ndarray:
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
        return np.array([time.perf_counter(), time.process_time(), peak])

    prepare(warm_up)  # so that imports are not counted
    before = now()
    prepare(path)
    return tuple(now() - before)


def loading(folder: Path) -> None:
    table, path, small = [], folder / "large.csv", folder / "small.csv"
    write(small, 1000)
    for rows, european in [*((rows, False) for rows in ROWS), (1_000_000, True)]:
        write(path, rows, european)
        # A fresh process each time, since peak memory never falls.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            found = list(pool.map(measured, [path] * REPEATS, [small] * REPEATS))
        wall, processor, memory = np.median(found, 0)
        name = f"{rows:,}" + ", with decimal commas" * european
        table.append(
            [name, f"{path.stat().st_size / 1e6:,.0f}", f"{wall:.1f}", f"{processor:.1f}", f"{memory:,.0f}"]
        )
    trials.print_table(["Rows", "File, MB", "Wall, s", "Processor, s", "Peak memory, MB"], table)


def accuracy(folder: Path) -> None:
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/table.py"))["main"]
    scores = []
    for seed in range(SEEDS):
        result, _ = main(folder, seed, engine="inline", progress=False, out=folder / f".run{seed}")
        pooled, alone = (result.summary["baselines"][name] for name in ("pooled", "alone"))
        scores.append([result.accuracy, pooled["accuracy"], _logistic_regression(folder), alone["mean"]])
    names = ["Federated", "Pooled", "Pooled, scikit-learn's logistic regression", "Each client alone"]
    table = []
    for name, column in zip(names, 100 * np.array(scores).T, strict=True):
        gaps = column - 100 * np.array(scores)[:, 0]
        gap = f"{gaps.mean():+.2f} ± {statistics.stdev(gaps) / SEEDS**0.5:.2f}" if gaps.any() else ""
        table.append([name, f"{column.mean():.1f}%", gap])
    trials.print_table(["Training", "Accuracy", "Points from federated, with standard error"], table)


def _logistic_regression(folder: Path) -> float:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    def read(name: str) -> tuple[np.ndarray, np.ndarray]:
        cells = np.loadtxt(folder / name, str, delimiter=",", skiprows=1)
        return cells[:, :-1].astype(float), cells[:, -1]

    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(*read("train.csv"))
    return float(model.score(*read("test.csv")))


if __name__ == "__main__":
    for experiment in sys.argv[1:] or ("loading", "accuracy"):
        with tempfile.TemporaryDirectory() as scratch:
            {"loading": loading, "accuracy": accuracy}[experiment](Path(scratch))

"""Times Covey beside pfl, Flower and a plain PyTorch loop, and prints a Markdown table.

The peers need an environment of their own, on Linux:

    python -m venv /tmp/peer-env
    /tmp/peer-env/bin/pip install -r benchmarks/speed/requirements.txt
    COVEY_DATA=FOLDER python benchmarks/speed/run.py --peer-python /tmp/peer-env/bin/python

FOLDER/fashion-mnist holds the four gzipped IDX files. Every figure is wall time, never simulated time.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from contenders import CONTENDERS, command
from footprint import run_measured
from offline import offline_environment
from workloads import PEER_WORKERS, WORKLOADS

_DATA_FILES = [
    f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
]
_HEADINGS = (
    "Workload",
    "Contender",
    "Seconds per round",
    "Range",
    "Ratio to Covey",
    "Whole command, s",
    "Peak PSS, GiB",
    "Accuracy",
)
_LOG_LINES_SHOWN = 80


@dataclass(frozen=True)
class Result:
    seconds_per_round: float
    command_seconds: float
    peak_bytes: int
    accuracy: float


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--repeats", type=int, default=3, help="runs of each pair (default: 3)")
    parser.add_argument("--rounds", type=int, help="instead of each workload's own, for a quick check")
    parser.add_argument("--peer-python", default=sys.executable, help="runs every contender but Covey")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the benchmark needs Linux, where /proc gives each process's memory")
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    if options.rounds is not None and options.rounds < 2:
        parser.error("--rounds must be 2 or more, because the first round is not timed")
    if shutil.which(options.peer_python) is None:
        parser.error(f"--peer-python {options.peer_python} is not a program; --help shows how to set it up")
    data = os.environ.get("COVEY_DATA")
    if not data or not all(Path(data, "fashion-mnist", name).is_file() for name in _DATA_FILES):
        parser.error(f"set COVEY_DATA to a folder whose fashion-mnist/ holds {', '.join(_DATA_FILES)}")
    return options


def run_trial(contender: str, workload: str, rounds: int, peer_python: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        out, log = scratch / "out", scratch / "log"
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}  # pfl would take a GPU if it saw one
        if contender != "covey":
            environment |= offline_environment(scratch)
        footprint = run_measured(command(contender, workload, rounds, out, peer_python), environment, log)
        if footprint.status != 0 or not (out / "summary.json").is_file():
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:])
            raise SystemExit(
                f"{tail}\n\n{contender} did not finish {workload} (exit status {footprint.status})."
            )
        summary = json.loads((out / "summary.json").read_text())
    return Result(summary["seconds_per_round"], footprint.seconds, footprint.peak_bytes, summary["accuracy"])


def table(results: dict[tuple[str, str], list[Result]]) -> str:
    """One row for each workload and contender, with medians over the repeats."""
    rows = [_HEADINGS, ("---", "---", *["---:"] * (len(_HEADINGS) - 2))]
    for (workload, contender), runs in results.items():
        seconds = [run.seconds_per_round for run in runs]
        coveys = [run.seconds_per_round for run in results.get((workload, "covey"), [])]
        rows.append(
            (
                f"`{workload}`",
                CONTENDERS[contender],
                f"{median(seconds):.3f}",
                f"{min(seconds):.3f} to {max(seconds):.3f}",
                f"{median(seconds) / median(coveys):.2f}" if coveys else "",
                f"{median(run.command_seconds for run in runs):.1f}",
                f"{median(run.peak_bytes for run in runs) / 2**30:.2f}",
                f"{median(run.accuracy for run in runs):.1%}",
            )
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    options = parse_options()
    if (cores := len(os.sched_getaffinity(0))) > PEER_WORKERS:
        print(
            f"Covey can use all {cores} cores, but the peers have {PEER_WORKERS} workers. "
            f"For a fair table, run this under `taskset -c 0-{PEER_WORKERS - 1}`.",
            file=sys.stderr,
        )
    results: defaultdict[tuple[str, str], list[Result]] = defaultdict(list)
    for repeat in range(options.repeats):
        # A machine's speed drifts, so contenders run back to back and take turns to go first.
        first = repeat % len(options.contenders)
        for workload in options.workloads:
            rounds = options.rounds or WORKLOADS[workload].rounds
            for contender in options.contenders[first:] + options.contenders[:first]:
                result = run_trial(contender, workload, rounds, options.peer_python)
                results[workload, contender].append(result)
                progress = f"{repeat + 1}/{options.repeats} {workload} {contender}"
                print(f"{progress}: {result.seconds_per_round:.3f} s per round", file=sys.stderr)
    print(table(results))


if __name__ == "__main__":
    main()

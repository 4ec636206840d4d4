"""Runs a command, and measures its wall time and the peak memory of its process tree. Linux only."""

import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# Reading PSS walks a process's page tables, so sampling more often would slow what is being timed.
_SAMPLE_SECONDS = 0.5


@dataclass(frozen=True)
class Footprint:
    status: int
    seconds: float
    peak_bytes: int


def run_measured(command: list[str], environment: Mapping[str, str], log: Path) -> Footprint:
    samples = [0]
    ended = threading.Event()

    def sample(root: int) -> None:
        while not ended.wait(_SAMPLE_SECONDS):
            samples.append(sum(_pss_bytes(pid) for pid in _family(root)))

    start = time.perf_counter()
    with (
        log.open("wb") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT) as process,
    ):
        threading.Thread(target=sample, args=(process.pid,), daemon=True).start()
        try:
            status = process.wait()
        finally:
            ended.set()
    return Footprint(status, time.perf_counter() - start, max(samples))


def _family(root: int) -> list[int]:
    children: defaultdict[int, list[int]] = defaultdict(list)
    for folder in Path("/proc").glob("[0-9]*"):
        children[_proc_number(folder / "status", b"PPid:")].append(int(folder.name))
    family, waiting = [], [root]
    while waiting:
        family.append(waiting.pop())
        waiting += children[family[-1]]
    return family


def _pss_bytes(pid: int) -> int:
    """Proportional set size, which counts a page that processes share once in their sum."""
    return 1024 * _proc_number(Path(f"/proc/{pid}/smaps_rollup"), b"Pss:")


def _proc_number(path: Path, label: bytes) -> int:
    """The number after `label`, or 0 if the process has ended."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError:
        return 0
    return next((int(line.split()[1]) for line in lines if line.startswith(label)), 0)

"""How quick the dashboard is on a large run, measured at the real command and in Chromium.

The log comes from a real simulation of a tiny model. Its last rounds are held back and appended one at a
time, as a running run would write them. It needs Playwright, and chromium on the PATH.
"""

import argparse
import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from playwright.sync_api import sync_playwright

import covey

UPDATES = 5
FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def simulate(out: Path, clients: int, tasks: int, rounds: int) -> None:
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=4 * clients + 500)
    x = (rng.normal(size=(10, 8))[y] + rng.normal(size=(len(y), 8))).astype(np.float32)
    covey.run(
        data=(x[500:], y[500:]),
        test=(x[:500], y[:500]),
        model=torch.nn.Linear(8, 10),
        clients=clients,
        per_round=tasks // rounds,
        rounds=rounds,
        partition="iid",
        fleet="edge",
        out=out,
        progress=False,
    )


class Replay:
    """A copy of a run, without its last rounds."""

    def __init__(self, run: Path, folder: Path) -> None:
        folder.mkdir()
        shutil.copy(run / "config.toml", folder)
        self.folder, self._log = folder, (run / "events.jsonl").read_bytes()
        self._ends, position = [], 0
        for line in self._log.splitlines(keepends=True):
            position += len(line)
            if json.loads(line)["event"] == "round":
                self._ends.append(position)
        self.rounds = len(self._ends) - UPDATES
        (folder / "events.jsonl").write_bytes(self._log[: self._ends[self.rounds - 1]])

    def add_round(self) -> None:
        with open(self.folder / "events.jsonl", "ab") as log:
            log.write(self._log[self._ends[self.rounds - 1] : self._ends[self.rounds]])
        self.rounds += 1


@contextmanager
def dashboard(folder: Path) -> Iterator[tuple[str, Path]]:
    """Its address, and its process's folder under /proc."""
    line = [sys.executable, "-m", "covey", "dashboard", folder, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1], Path(f"/proc/{process.pid}")
        finally:
            process.kill()


def ask(url: str, query: str = "") -> tuple[float, int]:
    """Seconds until the whole log is shown, and the bytes of that answer."""
    request = urllib.request.Request(f"{url}state?{query}", headers={"Accept-Encoding": "gzip"})
    began = time.perf_counter()
    while True:
        body = DIRECT.open(request).read()
        if not json.loads(gzip.decompress(body))["behind"]:
            return time.perf_counter() - began, len(body)


def processor_seconds(process: Path) -> float:
    """Unlike the time on the wall, it hardly depends on what else the machine is doing."""
    fields = (process / "stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_server(replay: Replay) -> None:
    with dashboard(replay.folder) as (url, process):

        def measure(label: str, queries: list[str], growing: bool = False) -> None:
            began, answers = processor_seconds(process), []
            for query in queries:
                if growing:
                    replay.add_round()
                answers.append(ask(url, query))
            work = (processor_seconds(process) - began) / len(queries)
            wall, size = (statistics.median(column) for column in zip(*answers, strict=True))
            print(f"{label:28} {wall:.3f} s, {work:.3f} s of the processor, {size / 1e3:.0f} kB")

        measure("first reading of the log", [""])
        measure("answer after a new round", [""] * UPDATES, growing=True)
        measure("answer with nothing new", [""] * UPDATES)
        measure("answer to a search", [f"search={digit}&sort=-loss" for digit in range(UPDATES)])
        peak = next(
            line for line in (process / "status").read_text().splitlines() if line.startswith("VmHWM")
        )
        print(f"server's peak memory         {int(peak.split()[1]) * 1024 / 1e6:.0f} MB")


def measure_browser(replay: Replay) -> None:
    with dashboard(replay.folder) as (url, _), sync_playwright() as playwright:
        ask(url)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS.split())
        page = browser.new_page(viewport={"width": 1400, "height": 900})

        def drawn(began: float) -> float:
            training = "document.querySelector('.plot[aria-label=Loss]')?.data?.[0].x.at(-1)"
            page.wait_for_function(f"round => {training} === round", arg=replay.rounds)
            return time.perf_counter() - began

        began = time.perf_counter()
        page.goto(url)
        print(f"opening the page in Chromium {drawn(began):.2f} s")
        delays = []
        for _ in range(UPDATES):
            replay.add_round()
            delays.append(drawn(time.perf_counter()))
        print(f"from the log to the screen   {statistics.median(delays):.2f} s, with the wait between polls")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=10_000)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--run", type=Path, help="where to keep the simulation, or find it from last time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = options.run or Path(scratch, "run")
        if not run.exists():
            simulate(run, options.clients, options.tasks, options.rounds)
        log = (run / "events.jsonl").read_bytes()
        clients = json.loads(log.partition(b"\n")[0])["clients"]
        print(f"{clients:,} clients, {len(log.splitlines()):,} events, {len(log) / 1e6:.0f} MB")
        print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
        measure_server(Replay(run, Path(scratch, "server")))
        measure_browser(Replay(run, Path(scratch, "browser")))


if __name__ == "__main__":
    main()

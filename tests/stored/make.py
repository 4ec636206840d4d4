"""Writes a set of stored runs, in today's formats, to the new folder that the argument names."""

import subprocess
import sys
import time
import tomllib
from collections.abc import Callable
from pathlib import Path

import numpy as np

import covey
from covey.runs.trees import load_tree, save_tree

SITES = {"north": 12, "south": 20}
# Every kind of client state that travels with a plan: controls, a residual, and the model last downloaded.
COMMON = ["--data=data", "--model=model.py:tiny", "--rounds=2", "--batch-size=8", "--lr=0.2"]
COMMON += ["--set=uplink=topk:0.5", "--set=downlink=topk:0.5", "--set=server_optimizer=momentum"]
MODEL = '''import torch


def tiny():
    """Its weights need no random numbers, which another PyTorch may draw differently."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 3, bias=False))
    for number, weights in enumerate(model.parameters()):
        weights.data = torch.sin(torch.arange(weights.numel()) * 1.7 + number).view_as(weights) / 2
    return model
'''


def write_inputs(folder: Path) -> None:
    """Three classes: with two, the head's rows change by equal amounts, and rounding decides the top-k."""
    rng = np.random.default_rng(0)
    for file, count in ({f"{name}/train": count for name, count in SITES.items()} | {"test": 16}).items():
        path, y = folder / "data" / f"{file}.npz", rng.integers(3, size=count)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, x=(rng.normal(size=(count, 4)) + 2 * y[:, None] - 2).astype(np.float32), y=y)
    (folder / "model.py").write_text(MODEL)


def start(folder: Path, *arguments: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, "-m", "covey", *arguments], cwd=folder)


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def simulate(folder: Path) -> None:
    plan = ["--algorithm=fedbuff+scaffold", "--set=buffer=3", "--fleet=stragglers", "--engine=inline"]
    assert start(folder, "run", *COMMON, *plan, "--out=simulation").wait() == 0


def federate(folder: Path) -> None:
    """Finishes two rounds, extends the run, and kills it once north alone has replied in the third."""
    run, patient = folder / "server", ["--set=grace_seconds=600", "--set=checkpoint_seconds=600"]

    def join(name: str) -> subprocess.Popen[bytes]:
        address = tomllib.loads((run / "config.toml").read_text())["listen"]
        flags = [f"--data=data/{name}", "--model=model.py:tiny", f"--out={name}", f"--address={address}"]
        return start(folder, "join", f"{name}.toml", *flags)

    plan = ["--algorithm=scaffold", "--clients=2", "--listen=127.0.0.1:0"]
    processes = [start(folder, "serve", *COMMON, *plan, *patient, "--out=server")]
    try:
        until((run / "network/office.json").exists)
        for name in SITES:
            covey.invite(run, name, folder / f"{name}.toml", address="server.invalid:7461")
        processes += map(join, SITES)
        assert [process.wait(120) for process in processes] == [0, 0, 0]
        processes += start(folder, "resume", "server", "--rounds=4"), join("north")
        until(lambda: any('"reply"' in path.read_text() for path in run.glob("network/journal/*.jsonl")))
    finally:
        for process in reversed(processes):
            process.kill()
            process.wait()


def make_portable(folder: Path) -> None:
    """Paths in a settings file count from that file, so these hold wherever the folder is copied."""
    for path in folder.glob("*/*.toml"):
        path.write_text(path.read_text().replace(str(folder), ".."))
    for path in folder.glob("*/start.safetensors"):
        identity = load_tree(path)
        for name in ("data", "model"):
            identity["settings"][name] = identity["settings"][name].replace(str(folder), "..")
        save_tree(path, identity)
    for path in folder.glob("*/events.jsonl"):
        # Padded, since the checkpoint records the log's length.
        model = f'"{folder}/model.py:tiny"'
        path.write_text(path.read_text().replace(model, '"../model.py:tiny"'.ljust(len(model))))
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        if path.name in (".lock", "report.html") or path.suffix == ".pyc":
            path.unlink()
        else:
            assert str(folder).encode() not in path.read_bytes(), path


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    target.mkdir()
    for step in (write_inputs, simulate, federate, make_portable):
        step(target)

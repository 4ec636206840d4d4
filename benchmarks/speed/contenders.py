"""The command that runs a workload for each contender. Each one writes `summary.json` into `out`."""

import socket
import sys
from pathlib import Path

from workloads import LEARNING_RATE, PEER_WORKERS, WORKLOADS

CONTENDERS = {
    "covey": "Covey",
    "pfl": f"pfl, {PEER_WORKERS} workers",
    "flower": f"Flower, {PEER_WORKERS} workers",
    "plain": "Plain loop",
}


def command(contender: str, workload: str, rounds: int, out: Path, peer_python: str) -> list[str]:
    if contender == "covey":
        return _covey(workload, rounds, out)
    script = Path(__file__).with_name(f"peer_{contender}.py")
    launcher = _torchrun() if contender == "pfl" else []
    return [peer_python, *launcher, str(script), workload, str(rounds), str(out)]


def _covey(name: str, rounds: int, out: Path) -> list[str]:
    workload = WORKLOADS[name]
    steps = workload.local_steps
    flags = {
        "--data": "fashion-mnist",
        "--model": workload.model,
        "--clients": workload.clients,
        "--per-round": workload.per_round,
        "--partition": "iid",
        "--rounds": rounds,
        "--batch-size": workload.batch_size,
        "--lr": LEARNING_RATE,
        **({"--local-epochs": 1} if steps is None else {"--local-steps": steps}),
        "--eval-every": rounds,
        "--out": out,
    }
    return [sys.executable, "-m", "covey", "run", *(str(word) for pair in flags.items() for word in pair)]


def _torchrun() -> list[str]:
    with socket.socket() as placeholder:
        placeholder.bind(("127.0.0.1", 0))
        free_port = placeholder.getsockname()[1]
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={PEER_WORKERS}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port}",
    ]

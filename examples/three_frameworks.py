"""A server and three sites, each a process of its own: one in PyTorch, one in MindSpore and one in JAX.

    python examples/three_frameworks.py --mindspore-python .venv-mindspore/bin/python

Any further flags go to `covey serve`, such as --dashboard, or --model resnet50 --rounds 1.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import covey
from covey.data import federate, load

PLAN = """
model = "cnn"
norm = "batch"
rounds = 10
milestones = [6]
batch_size = 64
lr = 0.01
momentum = 0.9
weight_decay = 1e-3
holdout = 0.05
test_locally = true
"""


def write_shards(folder, source, names, limit):
    """Each site has its own mix of classes."""
    data = federate(load(source), clients=len(names), partition="dirichlet:0.5", seed=0)
    parts = {f"{name}/train.npz": data.train(number) for number, name in enumerate(names)}
    for file, examples in (parts | {"test.npz": data.test}).items():
        x, y = examples.take(np.random.default_rng(0).permutation(len(examples))[:limit])
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        np.savez(folder / file, x=x, y=y)
    return len(data.classes)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--frameworks", default="torch,mindspore,jax")
    parser.add_argument(
        "--mindspore-python", default=sys.executable, help="of the environment with MindSpore"
    )
    parser.add_argument("--data", default="sample")
    parser.add_argument("--examples", type=int, help="the most for each site, and for the test set")
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("three-frameworks-%H%M%S")))
    options, flags = parser.parse_known_args()
    out, sites = options.out, {f"site{n}": name for n, name in enumerate(options.frameworks.split(","), 1)}
    out.mkdir(parents=True)
    classes = write_shards(out / "data", options.data, sites, options.examples)
    (out / "plan.toml").write_text(f"{PLAN}clients = {len(sites)}\nclasses = ['{classes}']\n")

    def start(python, *arguments, **more):
        # The four share this machine's cores.
        return subprocess.Popen(
            [python, "-m", "covey", *arguments], env={"OMP_NUM_THREADS": "1", **os.environ}, **more
        )

    processes = [
        start(
            sys.executable,
            "serve",
            out / "plan.toml",
            "--data",
            out / "data",
            "--listen",
            "127.0.0.1:0",
            "--out",
            out / "server",
            *flags,
        )
    ]
    try:
        while processes[0].poll() is None and not can_invite(out / "server"):
            time.sleep(0.1)
        for name, framework in sites.items() if processes[0].poll() is None else ():
            covey.invite(out / "server", name, out / f"{name}.toml")
            python = options.mindspore_python if framework == "mindspore" else sys.executable
            places = ("--data", out / "data" / name, "--out", out / name)
            with open(out / f"{name}.log", "w") as log:
                processes.append(
                    start(python, "join", out / f"{name}.toml", "--framework", framework, *places, stdout=log)
                )
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.1)
        return next(filter(None, codes), 0)
    finally:
        for process in processes:
            process.terminate()
            process.wait()


def can_invite(run):
    try:
        return covey.invitations(run) is not None
    except covey.InputError:
        return False


if __name__ == "__main__":
    sys.exit(main())

"""Peak memory of SCAFFOLD with 1,000 clients of a 10 MB model. It needs Linux, and 12 GB of disk."""

import json
import os
import sys
import tempfile
from pathlib import Path

from torch import nn

sys.path.append(str(Path(__file__).parents[1] / "speed"))
from footprint import run_measured

FLAGS = "--algorithm scaffold --clients 1000 --per-round 1000 --rounds 2 --local-steps 1 --eval-every 2"


def ten_megabytes() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 3150), nn.ReLU(), nn.Linear(3150, 10))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        out, log = Path(scratch, "run"), Path(scratch, "log")
        command = [
            sys.executable,
            "-m",
            "covey",
            "run",
            *FLAGS.split(),
            "--model",
            f"{__file__}:ten_megabytes",
        ]
        footprint = run_measured([*command, "--out", str(out)], os.environ, log)
        if footprint.status:
            sys.exit(log.read_text())
        summary, states = json.loads((out / "summary.json").read_text()), list((out / "clients").iterdir())
        print(
            f"Model {4 * summary['parameters'] / 1e6:.1f} MB; {len(states):,} clients' state, "
            f"{sum(path.stat().st_size for path in states) / 1e9:.1f} GB on disk; "
            f"peak PSS {footprint.peak_bytes / 1e9:.2f} GB; {footprint.seconds:.0f} s."
        )


if __name__ == "__main__":
    main()

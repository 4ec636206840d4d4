"""The benchmarks are too long to run here, but they use private names that a refactoring may move."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.heavy
@pytest.mark.parametrize("folder", ["evidence", "speed"])
def test_every_script_imports(folder):
    scripts = [path.stem for path in (BENCHMARKS / folder).glob("*.py") if not path.stem.startswith("peer_")]
    command = [sys.executable, "-c", f"import {', '.join(scripts)}"]
    ended = subprocess.run(command, cwd=BENCHMARKS / folder, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr

"""A process beside the run, for the dashboard or one tracker.

A thread would share the run's interpreter lock and its global random generators, and could not be stopped
when a tracking server hangs. The process takes its job and then the run's outcome on its standard input, and
each line of its standard output is for the user.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from covey.text import printable

NAMES = {"dashboard": "The dashboard", "tensorboard": "TensorBoard", "mlflow": "MLflow"}


class Sidecar:
    def __init__(self, kind: str, job: dict[str, Any], say: Callable[[str], None]) -> None:
        self.name, self._say = NAMES[kind], say
        self.spoke = threading.Event()  # or ended
        self._abandoned = False
        self._process: subprocess.Popen[bytes] | None = None
        self._relay = threading.Thread(target=self._pass_on, name=f"covey-{kind}", daemon=True)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "covey.watching.jobs"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                # Ctrl-C is the run's to handle.
                process_group=None if sys.platform == "win32" else 0,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            say(f"{self.name} could not start: {error.strerror}. Training goes on.")
        self._tell(json.dumps(job | {"kind": kind}))
        self._relay.start()

    def end(self, outcome: str) -> None:
        self._tell(outcome)

    def wait(self, seconds: float) -> bool:
        self._relay.join(seconds)
        return not self._relay.is_alive()

    def abandon(self) -> None:
        self._abandoned = True
        if self._process and self._process.stdin:
            self._process.kill()
            self._process.wait()
            with suppress(OSError):
                self._process.stdin.close()

    def _tell(self, line: str) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError):  # it has died, which the relay reports
                self._process.stdin.write(f"{line}\n".encode())
                self._process.stdin.flush()

    def _pass_on(self) -> None:
        if self._process and self._process.stdout:
            with self._process.stdout as lines:
                for line in lines:
                    self._say(printable(line.decode(errors="replace").rstrip()))
                    self.spoke.set()
            if (status := self._process.wait()) and not self._abandoned:
                self._say(f"{self.name} died with status {status}. Training is not affected.")
        self.spoke.set()

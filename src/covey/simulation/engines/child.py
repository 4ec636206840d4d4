"""A fresh, single-threaded interpreter that takes messages through one pipe and answers through another."""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from covey.simulation.engines import transport
from covey.simulation.engines.bench import KEEP_MEMORY, ONE_THREAD

_BOOT = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {} import main; main(*sys.argv[2:])"


class Child:
    """Runs `module`'s `main`. Each answer goes to `answers` with this child, and None once it is gone."""

    def __init__(
        self,
        module: str,
        answers: "queue.SimpleQueue[tuple[Any, bytes | None]]",
        arguments: Sequence[str] = (),
        descriptors: Sequence[int] = (),
    ) -> None:
        paths = json.dumps([str(path) for path in sys.path])
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT.format(module), paths, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**KEEP_MEMORY, **os.environ, **ONE_THREAD},
            pass_fds=() if sys.platform == "win32" else descriptors,
            # Out of reach of the terminal's Ctrl-C, which is the parent's to handle.
            process_group=None if sys.platform == "win32" else 0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        threading.Thread(target=self._listen, args=(answers,), daemon=True).start()

    @property
    def ending(self) -> str:
        status = self.process.returncode
        return f"signal {-status}" if status < 0 else f"exit status {status}"

    def send(self, message: bytes) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(OSError):  # the listener reports a death
            transport.send(self.process.stdin, message)

    def stop(self) -> None:
        assert self.process.stdin is not None
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):
            self.process.stdin.close()

    def _listen(self, answers: "queue.SimpleQueue[tuple[Any, bytes | None]]") -> None:
        assert self.process.stdout is not None
        with self.process.stdout as pipe:
            for message in transport.receive_all(pipe):
                answers.put((self, message))
        answers.put((self, None))

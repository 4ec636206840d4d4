"""Runs jobs in long-lived, single-threaded processes that share data and weights in memory.

Workers are fresh interpreters that never import the user's script, so it needs no `__main__` guard.
"""

import contextlib
import itertools
import json
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections import deque
from functools import partial

from covey.simulation.engines import transport
from covey.simulation.engines.arena import Arena, Place
from covey.simulation.engines.bench import KEEP_MEMORY, ONE_THREAD, release_memory
from covey.simulation.engines.pool import Pool, Worker
from covey.simulation.workshop import Job, Setup

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from covey.simulation.engines.worker import main; main(*sys.argv[2:])"
)

Answers = queue.SimpleQueue[tuple["_Worker", bytes | None]]


class _Worker(Worker):
    def __init__(
        self, shared: Arena, publish: transport.Publisher[Place], device: str, preload: str, answers: Answers
    ) -> None:
        super().__init__()
        self.device, self.arena, self._publish = device, Arena.create(), publish
        self.freed: deque[Place] = deque()
        arguments = [json.dumps([str(path) for path in sys.path]), shared.address, self.arena.address]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, *arguments, device, preload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**KEEP_MEMORY, **os.environ, **ONE_THREAD},
            pass_fds=() if sys.platform == "win32" else (shared.descriptor, self.arena.descriptor),
            # Out of reach of the terminal's Ctrl-C, which is the coordinator's to handle.
            process_group=None if sys.platform == "win32" else 0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._listener = threading.Thread(target=self._listen, args=(answers,), daemon=True)
        self._listener.start()

    def give(self, job: Job) -> None:
        freed = [self.freed.popleft() for _ in range(len(self.freed))]
        self.send(pickle.dumps((freed, transport.dumps(job, self._publish))))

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
        self.arena.close()

    def _listen(self, answers: Answers) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as pipe:
            for message in transport.receive_all(pipe):
                answers.put((self, message))
        answers.put((self, None))


class ProcessEngine(Pool[_Worker]):
    """Starts its workers at once, so that they import `preload` while the run is being prepared."""

    def __init__(self, workers: int, devices: list[str], preload: str) -> None:
        super().__init__()
        self._preload, self._setup = preload, b""
        self._arena = Arena.create()
        self._publish = transport.Publisher(self._arena.put, self._arena.free)
        self._answers: Answers = queue.SimpleQueue()
        self._workers = [
            self._spawn(device) for device in itertools.islice(itertools.cycle(devices), workers)
        ]

    def start(self, setup: Setup) -> None:
        self._kept = setup  # its arrays stay shared only while they live
        self._setup = transport.dumps_setup(setup, self._publish)
        for worker in self._workers:
            worker.send(self._setup)
        release_memory()

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        self._workers.clear()
        self._publish.close()
        self._arena.close()

    def _spawn(self, device: str) -> _Worker:
        return _Worker(self._arena, self._publish, device, self._preload, self._answers)

    def _hear(self, seconds: float) -> bool:
        try:
            worker, answer = self._answers.get(timeout=seconds)
        except queue.Empty:
            return False
        if answer is None:
            self._replace(worker)
        else:
            fetch = partial(worker.arena.read, release=worker.freed.append)
            self._answered(worker, *transport.loads(answer, fetch))
        return True

    def _replace(self, dead: _Worker) -> None:
        dead.stop()
        status = dead.process.returncode
        self._lost(dead, f"signal {-status}" if status < 0 else f"exit status {status}")
        self._workers.append(self._spawn(dead.device))
        self._workers[-1].send(self._setup)

"""Runs jobs in long-lived, single-threaded processes that share data and weights in memory.

Workers are fresh interpreters that never import the user's script, so it needs no `__main__` guard.
"""

import contextlib
import heapq
import itertools
import json
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from covey.errors import InputError, RunError, describe
from covey.simulation.engines import transport
from covey.simulation.engines.arena import Arena, Place
from covey.simulation.engines.base import Engine, Order
from covey.simulation.workshop import Job, Setup

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from covey.simulation.engines.worker import main; main(*sys.argv[2:])"
)
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
# glibc otherwise returns each large gradient to the system, and every step faults its pages in again.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 31)}
_CRASHES_PER_JOB = 3
_BACKLOG_BYTES = 128 << 20  # of results not yet asked for, beyond which workers stop running ahead

Answers = queue.SimpleQueue[tuple["_Worker", bytes | None]]


class _Worker:
    def __init__(self, shared: Arena, device: str, preload: str, answers: Answers) -> None:
        self.device, self.arena = device, Arena.create()
        self.jobs: deque[tuple[Order, Job]] = deque()  # a job's arrays must live until it is answered
        self.freed: deque[Place] = deque()
        arguments = [json.dumps([str(path) for path in sys.path]), shared.address, self.arena.address]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, *arguments, device, preload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**KEEP_MEMORY, **os.environ, **_ONE_THREAD},
            pass_fds=() if sys.platform == "win32" else (shared.descriptor, self.arena.descriptor),
            # Out of reach of the terminal's Ctrl-C, which is the coordinator's to handle.
            process_group=None if sys.platform == "win32" else 0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._listener = threading.Thread(target=self._listen, args=(answers,), daemon=True)
        self._listener.start()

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


class ProcessEngine(Engine):
    """Starts its workers at once, so that they import `preload` while the run is being prepared."""

    def __init__(self, workers: int, devices: list[str], preload: str) -> None:
        super().__init__()
        self._preload, self._setup = preload, b""
        self._arena = Arena.create()
        self._publish = transport.Publisher(self._arena)
        self._answers: Answers = queue.SimpleQueue()
        self._waiting: list[tuple[tuple[float, ...], int, Order]] = []
        self._backlog: dict[Order, int] = {}
        self._numbers = itertools.count()
        self._workers = [
            self._spawn(device) for device in itertools.islice(itertools.cycle(devices), workers)
        ]

    def start(self, setup: Setup) -> None:
        self._kept = setup  # its arrays stay shared only while they live
        try:
            self._setup = transport.dumps(setup, self._publish)
        except Exception as error:
            raise InputError(
                f"The model or plan cannot be sent to the workers ({describe(error)}). Pass a function that "
                "builds the model instead of the model itself, or use engine='inline'."
            ) from error
        for worker in self._workers:
            worker.send(self._setup)

    def submit(self, make: Callable[[], Job], priority: tuple[float, ...]) -> Order:
        order = super().submit(make, priority)
        self._enqueue(order)
        return order

    def result(self, order: Order) -> Any:
        while True:
            while not self._answers.empty():
                self._take(*self._answers.get())
            self._backlog.pop(order, None)
            self._assign(awaited=order)
            if order.make is None:
                return order.result
            # With a timeout, because on Windows an endless wait cannot be interrupted.
            with contextlib.suppress(queue.Empty):
                self._take(*self._answers.get(timeout=1))

    def cancel(self, order: Order) -> None:
        super().cancel(order)
        self._backlog.pop(order, None)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        self._workers.clear()
        self._publish.close()
        self._arena.close()

    def _spawn(self, device: str) -> _Worker:
        return _Worker(self._arena, device, self._preload, self._answers)

    def _enqueue(self, order: Order) -> None:
        heapq.heappush(self._waiting, (order.priority, next(self._numbers), order))

    def _assign(self, awaited: Order) -> None:
        while self._waiting:
            if sum(self._backlog.values()) > _BACKLOG_BYTES and not self._is_waiting(awaited):
                return
            worker = min(self._workers, key=lambda worker: len(worker.jobs))
            # A second job keeps a worker busy while the coordinator works, but the last few go only to
            # idle workers, so that none is left with two while another has none.
            if len(worker.jobs) >= (2 if len(self._waiting) > len(self._workers) else 1):
                return
            order = heapq.heappop(self._waiting)[2]
            if order.make is not None:
                job = order.make()
                worker.jobs.append((order, job))
                freed = [worker.freed.popleft() for _ in range(len(worker.freed))]
                worker.send(pickle.dumps((freed, transport.dumps(job, self._publish))))

    def _is_waiting(self, order: Order) -> bool:
        running = (job[0] for worker in self._workers for job in worker.jobs)
        return order.make is not None and order not in running

    def _take(self, worker: _Worker, answer: bytes | None) -> None:
        if answer is None:
            self._replace(worker)
            return
        order, _ = worker.jobs.popleft()
        (order.result, failure), size = transport.loads(answer, worker.arena, worker.freed.append)
        if failure:
            raise RunError(f"A worker failed with {failure}. To see where, use --engine inline.")
        if order.make is not None:  # or it was cancelled, and nobody will ask
            self._backlog[order] = size
        order.make = None

    def _replace(self, dead: _Worker) -> None:
        self._workers.remove(dead)
        dead.stop()
        status = dead.process.returncode
        cause = f"signal {-status}" if status < 0 else f"exit status {status}"
        if dead.jobs:
            running = dead.jobs[0][0]
            running.crashes += 1
            if running.crashes >= _CRASHES_PER_JOB:
                raise RunError(
                    f"{running.crashes} workers died on the same job, the last with {cause}. If memory ran "
                    "out, use fewer --workers or a smaller --batch-size; otherwise try --engine inline."
                )
        for order, _ in dead.jobs:
            self._enqueue(order)
        self.notices.append(f"A worker died with {cause}. It was replaced, and its tasks run again.")
        self._workers.append(self._spawn(dead.device))
        self._workers[-1].send(self._setup)

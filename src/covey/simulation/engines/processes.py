"""Runs jobs in long-lived, single-threaded processes that share data and weights in memory.

Workers are fresh interpreters that never import the user's script, so it needs no `__main__` guard.
"""

import itertools
import pickle
import queue
from collections import deque
from functools import partial

from covey.simulation.engines import transport
from covey.simulation.engines.arena import Arena, Place
from covey.simulation.engines.bench import release_memory
from covey.simulation.engines.child import Child
from covey.simulation.engines.pool import Pool, Worker
from covey.simulation.workshop import Job, Setup

Answers = queue.SimpleQueue[tuple["_Worker", bytes | None]]


class _Worker(Child, Worker):
    def __init__(
        self, shared: Arena, publish: transport.Publisher[Place], device: str, preload: str, answers: Answers
    ) -> None:
        Worker.__init__(self)
        self.device, self.arena, self._publish = device, Arena.create(), publish
        self.freed: deque[Place] = deque()
        arguments = shared.address, self.arena.address, device, preload
        descriptors = shared.descriptor, self.arena.descriptor
        Child.__init__(self, "covey.simulation.engines.worker", answers, arguments, descriptors)

    def give(self, job: Job) -> None:
        freed = [self.freed.popleft() for _ in range(len(self.freed))]
        self.send(pickle.dumps((freed, transport.dumps(job, self._publish))))

    def stop(self) -> None:
        super().stop()
        self.arena.close()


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
        self._lost(dead, dead.ending)
        self._workers.append(self._spawn(dead.device))
        self._workers[-1].send(self._setup)

"""Runs jobs on every rank of an MPI job. Rank 0 coordinates, and trains in a thread of its own."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from covey.data import FederatedData
from covey.data.sharding import Shard
from covey.errors import CoveyError, InputError, RunError, describe
from covey.simulation.engines import transport
from covey.simulation.engines.bench import Answer, Bench
from covey.simulation.engines.mpi_post import Letter, Post
from covey.simulation.engines.pool import Pool, Worker
from covey.simulation.workshop import Job, Scoring, Setup, Training

_SETUP, _JOB, _ANSWER, _CALL, _RETURN, _STOP, _STOPPED = (
    "setup",
    "job",
    "answer",
    "call",
    "return",
    "stop",
    "stopped",
)


@dataclass
class Station:
    """What a rank has of its own. Rank 0 can run any function on it, through `MpiEngine.call`."""

    rank: int
    local_rank: int  # among the ranks of its node
    device: str = "cpu"
    shard: Shard | None = None


OwnData = Callable[[Station], FederatedData]


class _Rank(Worker):
    def __init__(self, rank: int, deliver: Callable[[Job], None]) -> None:
        super().__init__(f"Rank {rank}")
        self._deliver = deliver

    def give(self, job: Job) -> None:
        self._deliver(job)


class MpiEngine(Pool[_Rank]):
    """The end of rank 0, while each other rank is in `follow`. It must be closed with `dismiss`."""

    def __init__(self, post: Post) -> None:
        super().__init__()
        self._post, self.size = post, post.size
        self._station = Station(post.rank, post.local_rank)
        self._own_jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._trainer: threading.Thread | None = None
        self._closed = False
        self._ranks = [_Rank(0, self._own_jobs.put)]
        self._ranks += [_Rank(rank, partial(self._send_job, rank)) for rank in range(1, post.size)]
        self._workers = self._ranks[::-1]  # of equally free ranks, rank 0 comes last: it has other work
        self.data_for: Callable[[int], OwnData] | None = None  # each rank's own, if it holds one client

    def call(self, function: Callable[[Station], Any], ranks: range | None = None) -> list[Any]:
        """The function's results on these ranks, by default all. Raises the first one's error."""
        ranks = range(self.size) if ranks is None else ranks
        for rank in filter(None, ranks):
            self._post.send(rank, _CALL, function)
        returned = {0: _outcome(lambda: function, self._station)} if 0 in ranks else {}
        while len(returned) < len(ranks):
            letter = self._post.inbox.get()
            if letter.kind == _RETURN:
                returned[letter.source] = letter.open()[0]
            else:
                self._answered(self._ranks[letter.source], *letter.open())
        for rank in ranks:
            if isinstance(returned[rank], CoveyError):
                raise returned[rank]
        return [returned[rank] for rank in ranks]

    def start(self, setup: Setup) -> None:
        def setup_for(rank: int) -> Setup:
            data: Any = self.data_for(rank) if self.data_for else setup.data  # see `_completed`
            return replace(setup, data=data)

        self.pinned = self.data_for is not None
        for rank in range(1, self.size):
            self._post.send(rank, _SETUP, setup_for(rank), dumps=transport.dumps_setup)
        own = setup_for(0)
        bench = Bench(lambda: _completed(own, self._station), self._station.device)
        self._trainer = threading.Thread(target=self._train, args=(bench,), daemon=True)
        self._trainer.start()

    def close(self) -> None:
        self._closed = True
        self._own_jobs.put(None)
        if self._trainer:
            self._trainer.join()

    def dismiss(self, ending: object) -> None:
        """Makes `follow` return `ending` on every other rank."""
        for rank in range(1, self.size):
            self._post.send(rank, _STOP, ending)
        for _ in range(1, self.size):
            while self._post.inbox.get().kind != _STOPPED:
                pass
        self._post.close()

    def _send_job(self, rank: int, job: Job) -> None:
        self._post.send(rank, _JOB, transport.self_contained(job), keep=True)

    def _train(self, bench: Bench) -> None:
        while (job := self._own_jobs.get()) is not None and not self._closed:
            answer = bench.answer(partial(_same, job))
            self._post.inbox.put(Letter(0, _ANSWER, partial(_measured, answer)))

    def _owner(self, job: Job) -> _Rank | None:
        if not self.pinned:
            return None
        if isinstance(job, Training):
            return self._ranks[job.assignments[0].ticket.client]
        return self._ranks[job.span.start if isinstance(job, Scoring) and job.held_out else 0]

    def _hear(self, seconds: float) -> bool:
        try:
            letter = self._post.inbox.get(timeout=seconds)
        except queue.Empty:
            return False
        self._answered(self._ranks[letter.source], *letter.open())
        return True


def follow(post: Post) -> Any:
    """Works for rank 0 until it ends the run, and gives what it said then."""
    station, bench = Station(post.rank, post.local_rank), None
    letters: deque[Letter] = deque()
    while True:
        while not letters or not post.inbox.empty():
            letters.append(post.inbox.get())
        letter = letters[-1] if letters[-1].kind == _STOP else letters.popleft()
        if letter.kind == _STOP:
            post.send(0, _STOPPED)
            post.close()
            return _value(letter)
        if letter.kind == _CALL:
            post.send(0, _RETURN, _outcome(partial(_value, letter), station))
        elif letter.kind == _SETUP:
            bench = Bench(partial(_received_setup, letter, station), station.device)
        else:
            assert bench is not None
            post.send(0, _ANSWER, bench.answer(partial(_value, letter)))


def _same(value: Any) -> Any:
    return value


def _measured(answer: Answer) -> tuple[Answer, int]:
    """With the size that it would have had from another rank."""
    sizes = transport.Enclosures(lambda array: array.nbytes)
    transport.dumps(answer, sizes.add)
    return answer, sum(sizes)


def _value(letter: Letter) -> Any:
    return letter.open()[0]


def _received_setup(letter: Letter, station: Station) -> Setup:
    return _completed(_value(letter), station)


def _completed(setup: Setup, station: Station) -> Setup:
    data: FederatedData | OwnData = setup.data
    return replace(setup, data=data(station)) if callable(data) else setup


def _outcome(function: Callable[[], Callable[[Station], Any]], station: Station) -> Any:
    """The result, or the error to raise."""
    try:
        return function()(station)
    except InputError as error:
        return InputError(f"On rank {station.rank}: {error}")
    except Exception as error:
        return RunError(f"Rank {station.rank} failed with {describe(error)}")

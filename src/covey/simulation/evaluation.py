"""Scores a model on the server's test set and on the clients' held-out data, across all workers."""

from dataclasses import dataclass

from covey.core.learner import Score
from covey.core.schema import Tensors
from covey.data import FederatedData
from covey.simulation.agenda import AT_ONCE
from covey.simulation.engines.base import Engine
from covey.simulation.workshop import Scoring

# Jobs are cut by the data alone, so that sums round alike for any number of workers.
_BATCHES_PER_JOB = 4
_CLIENTS_PER_JOB = 8
_MOST_JOBS = 32


@dataclass(frozen=True)
class Evaluation:
    test: Score
    clients: list[Score]  # empty if none holds data out

    @property
    def held_out(self) -> Score:
        return sum(self.clients, Score())

    @property
    def headline(self) -> Score:
        return self.test if self.test.examples else self.held_out


def evaluate(engine: Engine, weights: Tensors, data: FederatedData, batch_size: int) -> Evaluation:
    tests = _spans(len(data.test) if data.test else 0, _BATCHES_PER_JOB * batch_size)
    clients = _spans(data.clients if data.held_out_sizes.any() else 0, _CLIENTS_PER_JOB)
    jobs = [Scoring(weights, False, span, batch_size) for span in tests]
    jobs += [Scoring(weights, True, span, batch_size) for span in clients]
    orders = [engine.submit(lambda job=job: job, (AT_ONCE,)) for job in jobs]  # type: ignore[misc]
    scores: list[Score] = [score for order in orders for score in engine.result(order)]
    return Evaluation(sum(scores[: len(tests)], Score()), scores[len(tests) :])


def _spans(count: int, unit: int) -> list[range]:
    size = unit * max(-(-count // (unit * _MOST_JOBS)), 1)
    return [range(start, min(start + size, count)) for start in range(0, count, size)]

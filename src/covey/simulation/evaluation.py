"""Runs a model on the server's test set and on the clients' held-out data, across all workers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.core import seeds
from covey.core.examples import Array
from covey.core.learner import Score
from covey.core.schema import Role, Tensors
from covey.core.server import Server
from covey.data import FederatedData
from covey.simulation.agenda import AT_ONCE
from covey.simulation.engines.base import Engine
from covey.simulation.workshop import Measuring, Scoring

# Jobs are cut by the data alone, so that sums round alike for any number of workers.
_BATCHES_PER_JOB = 4
_CLIENTS_PER_JOB = 8
_MOST_JOBS = 32
_MEASURED_EXAMPLES = 256


@dataclass(frozen=True)
class Evaluation:
    test: Score
    held_out: Score

    @property
    def headline(self) -> Score:
        return self.test if self.test.examples else self.held_out


def exported_weights(engine: Engine, server: Server, data: FederatedData) -> Tensors:
    """The model to evaluate and save."""
    weights = server.weights
    if not (server.plan.view.recalibrates and server.schema.names(Role.STATISTIC)):
        return weights
    examples = data.test or data.evaluation.pool.subset(data.evaluation.groups.rows)
    rows = seeds.stream(server.seed, "statistics").permutation(len(examples))
    job = Measuring(weights, examples.take(np.resize(rows, _MEASURED_EXAMPLES))[0])
    measured: Tensors = engine.result(engine.submit(lambda: job, (AT_ONCE,)))
    return weights | measured


def evaluate(engine: Engine, weights: Tensors, data: FederatedData, batch_size: int) -> Evaluation:
    return Evaluation(*(sum(scores, Score()) for scores in _run(engine, weights, data, batch_size, False)))


def predict(
    engine: Engine, weights: Tensors, data: FederatedData, batch_size: int
) -> list[tuple[Array, Array]]:
    """Outputs and targets, for the test set and then for the held-out data."""
    return [
        (
            np.concatenate([pair[0] for pair in pairs] or [[]]),
            np.concatenate([pair[1] for pair in pairs] or [[]]),
        )
        for pairs in _run(engine, weights, data, batch_size, True)
    ]


def _run(
    engine: Engine, weights: Tensors, data: FederatedData, batch_size: int, outputs: bool
) -> list[list[Any]]:
    def submit(held_out: bool, span: range) -> Any:
        return engine.submit(lambda: Scoring(weights, held_out, span, batch_size, outputs), (AT_ONCE,))

    tests = _spans(len(data.test) if data.test else 0, _BATCHES_PER_JOB * batch_size)
    clients = _spans(data.clients if data.held_out_sizes.any() else 0, _CLIENTS_PER_JOB)
    groups = [submit(False, span) for span in tests], [submit(True, span) for span in clients]
    return [[item for order in orders for item in engine.result(order)] for orders in groups]


def _spans(count: int, unit: int) -> list[range]:
    size = unit * max(-(-count // (unit * _MOST_JOBS)), 1)
    return [range(start, min(start + size, count)) for start in range(0, count, size)]

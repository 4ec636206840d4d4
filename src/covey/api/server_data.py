"""What a real server knows of the data: a test set if it has one, and what the examples look like."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from covey.api.request import Request
from covey.core.examples import Examples
from covey.data import Dataset, FederatedData, objects, sources
from covey.data.assembly import assemble
from covey.data.dataset import Shares
from covey.data.groups import Groups
from covey.data.preparation import Preparation
from covey.data.tables.summary import ColumnSummary
from covey.errors import require
from covey.network.description import stand_in_inputs
from covey.network.site_data import aligned, numbered, prepared, problem_of

NO_DATA = "none"


@dataclass(frozen=True)
class ServerData:
    problem: Preparation | None  # None until the sites have told
    classes: tuple[str, ...]  # as set by the operator
    test: Examples | None = None
    notices: tuple[str, ...] = ()
    tables: Dataset | None = None  # a test table, which only the sites' summaries can prepare

    @property
    def tested(self) -> bool:
        return bool(self.test or self.tables)

    @property
    def labels(self) -> list[tuple[str, ColumnSummary]]:
        return self.tables.tables.labels if self.tables and self.tables.tables else []

    def settled(self, told: Preparation, notices: Sequence[str] = ()) -> "ServerData":
        problem, test, notices = told.with_classes(self.classes), None, (*self.notices, *notices)
        if self.tables:
            dataset = prepared(self.tables, problem, "The test set")
            test, notices = dataset.test, (*notices, *dataset.notices)
        return ServerData(problem, self.classes, test, tuple(notices))

    def federated(self, clients: int) -> FederatedData:
        """With made-up training examples, on which the model is tried."""
        assert self.problem is not None
        problem, x = self.problem, stand_in_inputs(self.problem)
        y = (
            np.arange(len(x)) % problem.outputs
            if problem.classes
            else np.ones((len(x), problem.outputs), np.float32)
        )
        pool, rows = Examples(x, y), np.tile(np.arange(len(x)), clients)
        training = Shares(pool, Groups.cut(rows, np.full(clients, len(x))))
        nothing = Shares(pool, Groups.cut(rows[:0], np.zeros(clients, np.int64)))
        data = FederatedData("natural", training, nothing, self.test, problem.classes, notices=self.notices)
        return replace(data, table=problem.table, resized=problem.resized)


def server_data(request: Request) -> ServerData:
    settings, classes = request.settings, request.settings.classes
    if len(classes) == 1:
        require(
            classes[0].isdecimal() and 1 < int(classes[0]) <= 10**6,
            "classes is a number above 1, or their names.",
        )
        classes = numbered(int(classes[0]))
    require(len(set(classes)) == len(classes), "classes names a class twice.")
    if request.data is None and settings.data.lower() == NO_DATA:
        if not settings.input_shape:
            return ServerData(None, classes)
        require(classes, "input_shape needs classes too. Or drop it, and the sites tell both.")
        return ServerData(
            Preparation(
                input_shape=settings.input_shape, input_type="float32", outputs=len(classes), classes=classes
            ),
            classes,
        )
    options = replace(settings.reading, client_column=None)
    if request.data is None:
        dataset = assemble(sources.read(settings.data, options, testing=True), options)
    else:
        dataset = assemble(objects.read(request.data, request.test, options), options)
    test = dataset.test or (None if dataset.natural else dataset.train)
    notices = ("The server evaluates on all of its data, which has no separate test set.",) * (
        test is dataset.train and request.data is None
    )
    if dataset.tables:
        return ServerData(None, classes, None, notices, replace(dataset, test=test) if test else None)
    problem = problem_of(dataset).with_classes(classes)
    require(
        settings.input_shape in ((), problem.input_shape),
        f"input_shape differs from the data's, {problem.input_shape}.",
    )
    return ServerData(
        problem, classes, aligned(test, dataset, problem, "The test set") if test else None, notices
    )

"""What a real server knows of the data: a test set if it has one, and what the examples look like."""

from dataclasses import dataclass

import numpy as np

from covey.api.request import Request
from covey.core.examples import Examples
from covey.data import FederatedData, from_objects, load
from covey.data.dataset import Shares
from covey.data.groups import Groups
from covey.errors import require
from covey.network.description import stand_in_inputs
from covey.network.protocol import Problem
from covey.network.site_data import aligned, numbered, problem_of

NO_DATA = "none"


@dataclass(frozen=True)
class ServerData:
    problem: Problem | None  # None until the sites have told
    classes: tuple[str, ...]  # as set by the operator
    test: Examples | None = None
    notices: tuple[str, ...] = ()

    def settled(self, told: Problem) -> "ServerData":
        return ServerData(_with_classes(told, self.classes), self.classes)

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
        return FederatedData("natural", training, nothing, self.test, problem.classes, notices=self.notices)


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
            Problem(
                input_shape=settings.input_shape, input_type="float32", outputs=len(classes), classes=classes
            ),
            classes,
        )
    if request.data is None:
        dataset = load(settings.data, label=settings.label, regression=settings.regression, testing=True)
    else:
        dataset = from_objects(
            request.data, request.test, label=settings.label, regression=settings.regression
        )
    problem = _with_classes(problem_of(dataset), classes)
    require(
        settings.input_shape in ((), problem.input_shape),
        f"input_shape differs from the data's, {problem.input_shape}.",
    )
    test = dataset.test or (None if dataset.natural else dataset.train)
    notices = ("The server evaluates on all of its data, which has no separate test set.",) * (
        test is dataset.train and request.data is None
    )
    return ServerData(
        problem, classes, aligned(test, dataset, problem, "The test set") if test else None, notices
    )


def _with_classes(problem: Problem, classes: tuple[str, ...]) -> Problem:
    return problem.model_copy(update={"classes": classes, "outputs": len(classes)}) if classes else problem

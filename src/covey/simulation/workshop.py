"""The jobs that engines run, and the object that runs them in each worker."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from covey.core import messages, wire
from covey.core.batches import plain_batches, prepare
from covey.core.client import Finished, perform, perform_together
from covey.core.events import Dropped, Status, Ticket
from covey.core.examples import Array
from covey.core.intake import Intake
from covey.core.learner import SimulatingLearner
from covey.core.memory import Edits, State
from covey.core.messages import Reply, Task
from covey.core.schema import Tensors
from covey.core.tally import Tally
from covey.data import FederatedData
from covey.errors import InputError, describe
from covey.simulation.faults import Fault, FaultyLearner


class Model(Protocol):
    """A model in some tensor library, in a form that can be sent to a worker."""

    @property
    def stack(self) -> int:
        """How many clients train best in one pass, or 0 if they must take the ordinary path."""
        ...

    def learner(self, device: str, frozen: Tensors) -> SimulatingLearner: ...

    def isolated(self) -> AbstractContextManager[None]:
        """While it is open, the library is single-threaded; afterwards its global state is as before."""
        ...


@dataclass(frozen=True)
class Setup:
    intake: Intake
    model: Model
    frozen: Tensors
    data: FederatedData
    faults: dict[int, Fault] = field(default_factory=dict)  # by client


@dataclass(frozen=True)
class Assignment:
    ticket: Ticket
    task: Task
    state: State


@dataclass(frozen=True)
class Training:
    """A block of tasks. If `summed`, the worker checks the replies and returns their tally."""

    assignments: list[Assignment]
    summed: bool


@dataclass(frozen=True)
class Outcome:
    """One task's result. In a summed block, the reply has lost its tensors to the tally."""

    reply: Reply | None = None
    size: int = 0  # of the whole reply on the wire
    edits: Edits = field(default_factory=dict)
    drop: Dropped | None = None


@dataclass(frozen=True)
class Outcomes:
    """What a block came to. The tally is empty unless it was summed."""

    by_task: dict[int, Outcome]
    tally: Tally


@dataclass(frozen=True)
class Scoring:
    """Scores a stretch of the test set or, if `held_out`, each of a stretch of clients."""

    weights: Tensors
    held_out: bool
    span: range
    batch_size: int
    local: dict[int, Tensors] = field(default_factory=dict)  # by client, in place of those of `weights`


@dataclass(frozen=True)
class Measuring:
    """Measures a model's running statistics."""

    weights: Tensors
    batch: Array


Job = Training | Scoring | Measuring


class _StackFailed(Exception):
    pass


class Workshop:
    def __init__(self, setup: Setup, device: str) -> None:
        self._setup = setup
        with setup.model.isolated():
            self._learner = setup.model.learner(device, setup.frozen)

    def run(self, job: Job) -> Outcomes | list[Any] | Tensors:
        with self._setup.model.isolated():
            if isinstance(job, Measuring):
                return self._learner.statistics(
                    job.weights, prepare(job.batch, self._setup.intake.plan.local)
                )
            if isinstance(job, Scoring):
                return self._score(job)
            try:
                return self._train(job, self._setup.model.stack)
            except _StackFailed:
                return self._train(job, stack=0)  # which tells whose fault it is

    def _train(self, job: Training, stack: int) -> Outcomes:
        tally, outcomes = Tally(), {}
        tickets = {assignment.task.id: assignment.ticket for assignment in job.assignments}
        for result in self._results(job.assignments, stack):
            if isinstance(result, Dropped):
                outcomes[result.task] = Outcome(drop=result)
            else:
                task = result.reply.task
                outcomes[task] = self._outcome(tickets[task], result, tally if job.summed else None)
            del result  # whose change the tally now has
        return Outcomes({task: outcomes[task] for task in tickets}, tally)

    def _results(self, assignments: list[Assignment], stack: int) -> Iterator[Finished | Dropped]:
        setup, together = self._setup, []
        for one in assignments:
            if stack and one.task.stage == messages.TRAINING and one.ticket.client not in setup.faults:
                together.append((one.task, setup.data.client(one.ticket.client), one.state))
            else:
                yield self._alone(one)
        count = -(-len(together) // (stack or 1))
        for number in range(count):
            work = together[len(together) * number // count : len(together) * (number + 1) // count]
            try:
                yield from perform_together(setup.intake.plan, setup.intake.schema, self._learner, work)
            except MemoryError:
                raise
            except Exception as error:
                raise _StackFailed from error

    def _alone(self, assignment: Assignment) -> Finished | Dropped:
        intake, ticket = self._setup.intake, assignment.ticket
        data = self._setup.data.client(ticket.client)
        fault = self._setup.faults.get(ticket.client)
        learner: Any = self._learner if fault is None else FaultyLearner(self._learner, intake.schema, fault)
        try:
            return perform(intake.plan, intake.schema, learner, assignment.task, data, assignment.state)
        except (MemoryError, InputError):
            raise  # the simulating machine's trouble, which must not pass for the client's
        except Exception as error:
            return Dropped(ticket.task, Status.FAILED, describe(error))

    def _outcome(self, ticket: Ticket, finished: Finished, tally: Tally | None) -> Outcome:
        intake, reply, size = self._setup.intake, finished.reply, wire.length(finished.reply)
        if tally is None:
            return Outcome(reply, size, finished.edits)
        update = intake.admit(ticket, reply, staleness=0)
        brief = replace(reply, fields={f: v for f, v in reply.fields.items() if f in messages.LOGGED})
        if isinstance(update, Dropped):
            return Outcome(brief, size, drop=update)
        intake.fold(tally, update)
        return Outcome(brief, size, finished.edits)

    def _score(self, job: Scoring) -> list[Any]:
        data, local = self._setup.data, self._setup.intake.plan.local
        if job.held_out:
            sets = [(data.held_out(client), job.weights | job.local.get(client, {})) for client in job.span]
        else:
            assert data.test is not None
            sets = [(data.test.subset(np.arange(job.span.start, job.span.stop)), job.weights)]
        return [
            self._learner.assess(weights, plain_batches(examples, job.batch_size, local), local)
            for examples, weights in sets
            if len(examples)
        ]

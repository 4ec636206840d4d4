"""Trains like lessons in step, with each client's tensors side by side."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from covey.core.examples import Array
from covey.core.learner import STEP_COUNT, Lesson, Trained
from covey.core.schema import Tensors
from covey.learners.torch.importance import ImportanceProbe
from covey.learners.torch.losses import are_correct, example_losses
from covey.learners.torch.runner import Runner
from covey.learners.torch.stacked import operators
from covey.learners.torch.stacked.linear import Deferred, Factored
from covey.learners.torch.stacked.operators import Own, Pass
from covey.learners.torch.stacked.program import Program
from covey.learners.torch.stepping import Stepper, is_plain
from covey.learners.torch.tensors import can_stand_in, to_array, to_tensor

_AMOUNTS = ("batch_size", "epochs", "steps")  # which the batches already reflect


def kind_of(lesson: Lesson) -> Hashable:
    """Lessons of one kind differ only in their arrays and their batches."""
    asked, state = lesson.adjustments, lesson.optimizer_state
    arrays = (asked.anchor, asked.shift, asked.step_shift, asked.masks, *state.values())
    return (
        tuple((name, values.shape) for name, values in lesson.weights.items()),
        (lesson.lr, lesson.return_state, *(v for k, v in vars(lesson.local).items() if k not in _AMOUNTS)),
        (asked.pull, tuple(asked.momentum.items()), frozenset(asked.sum_gradients), asked.importance),
        (tuple(state), *map(tuple, arrays)),
        tuple(int(count) for count in state.get(STEP_COUNT, {}).values()),
    )


def factorable(program: Program, lesson: Lesson) -> list[str]:
    """The weights that only linear layers use, and whose step is plain SGD."""

    def only_linear(weight: Own) -> bool:
        users = program.users(weight)
        return bool(users) and all(c.function is operators.linear and c.args[1:2] == (weight,) for c in users)

    names = () if lesson.adjustments.importance else lesson.weights
    return [name for name in names if only_linear(Own(name)) and is_plain(lesson, name)]


def deferrable(program: Program, lesson: Lesson, name: str, rows: int) -> bool:
    asked, users = lesson.adjustments, program.users(Own(name))
    once = len(users) == 1 and len(program.shapes[users[0].args[0]]) == 1
    touched = name in asked.shift or name in asked.step_shift or name in asked.masks
    return once and not touched and Deferred.pays(lesson.weights[name].shape, rows)


class Stack:
    """The lessons are of one kind, longest first, so that those still training are always the first few."""

    def __init__(self, program: Program, runner: Runner, lessons: Sequence[Lesson]) -> None:
        self._program, self._runner, self._lessons = program, runner, lessons
        first, clients = lessons[0], len(lessons)
        self._widths = [
            max(lesson.sizes[step] for lesson in lessons if step < len(lesson.sizes))
            for step in range(len(first.sizes))
        ]
        self._factored: dict[str, Factored] = {}
        self._tensors: dict[str, Tensor] = {}
        plain, rows = factorable(program, first), sum(self._widths)
        for name, values in first.weights.items():
            if (
                name in plain
                and deferrable(program, first, name, rows)
                and self._all_start_from(name, values)
            ):
                start = to_tensor(values)  # which other workers may share
                if not can_stand_in(start, runner.tensor(name), runner.device):
                    start = self._stacked(name, [values])[0]
                self._factored[name] = Deferred(start, first.lr, clients, rows)
                continue
            self._tensors[name] = self._stacked(name, [lesson.weights[name] for lesson in lessons])
            if name in plain:
                self._factored[name] = Factored(self._tensors[name], first.lr)
        self._parameters = {n: t for n, t in self._tensors.items() if runner.tensor(n).requires_grad}
        self._stepper = Stepper(self._parameters, _side_by_side(lessons), stacked=True)
        squaring = first.adjustments.importance
        self._probe = ImportanceProbe(squaring, self._parameters, {}) if squaring else None
        self._losses, self._correct = (np.empty((clients, len(first.sizes))) for _ in range(2))

    def train(self) -> Iterator[tuple[int, Trained]]:
        lessons = self._lessons
        batches = [iter(lesson.batches) for lesson in lessons]
        generators = [
            torch.Generator().manual_seed(lesson.seed) for lesson in lessons if self._program.random
        ]
        run = self._keep_first(len(lessons), generators)
        for step, width in enumerate(self._widths):
            self._step(run, [next(source) for source in batches[: run.clients]], step, width)
            going = sum(len(lesson.sizes) > step + 1 for lesson in lessons)
            if going < run.clients:
                arrays = {name: to_array(tensor) for name, tensor in run.tensors.items()}
            for client in range(going, run.clients):
                yield client, self._trained(arrays, client, step + 1)
            if 0 < going < run.clients:
                run = self._keep_first(going, generators)

    def _step(self, run: Pass, batches: list[tuple[Array, Array]], step: int, width: int) -> None:
        run.counts = [len(y) for _, y in batches]
        x, y = (np.concatenate([_padded(batch[part], width) for batch in batches]) for part in (0, 1))
        counts = np.array(run.counts)[:, None]
        real, targets = np.arange(width) < counts, self._runner.targets(y)
        with torch.enable_grad():
            outputs = self._program(run, self._runner.inputs(x))
            losses = example_losses(self._lessons[0].local.loss, outputs, targets)
            # A scalar, because passing a gradient to `backward` makes PyTorch import SymPy.
            losses.dot(torch.from_numpy((real / counts).reshape(-1)).to(losses)).backward()
        if self._probe:
            self._probe.note()
        with torch.no_grad():
            for layer in self._factored.values():
                layer.descend()
        self._stepper.step()
        correct = are_correct(outputs.detach(), targets)
        for record, values in ((self._losses, losses), (self._correct, correct)):
            record[: run.clients, step] = to_array(values).reshape(real.shape).sum(1, np.float64, where=real)
        self._losses[: run.clients, step] /= run.counts

    def _keep_first(self, clients: int, generators: list[torch.Generator]) -> Pass:
        tensors = {name: tensor[:clients] for name, tensor in self._tensors.items()}
        for name in self._parameters:  # in place, since the stepper and the probe share it
            self._parameters[name] = tensors[name].requires_grad_(name not in self._factored)
        self._stepper.keep_first(clients)
        return Pass([0] * clients, tensors, generators[:clients], self._factored)

    def _trained(self, arrays: Tensors, client: int, steps: int) -> Trained:
        def own(tensors: Tensors) -> Tensors:
            return {name: values[client, ...] if values.ndim else values for name, values in tensors.items()}

        lesson, stepper = self._lessons[client], self._stepper
        weights, changes = own(arrays), {}
        for name, layer in self._factored.items():
            if isinstance(layer, Deferred):
                changes[name] = to_array(layer.change(client))
                if name not in lesson.changes_suffice:
                    weights[name] = lesson.weights[name] + changes.pop(name)
        state = stepper.state() if lesson.return_state else {}
        return Trained(
            weights,
            self._losses[client, :steps],
            self._correct[client, :steps],
            {slot: own(tensors) for slot, tensors in state.items()},
            {name: to_array(sums[client]) for name, sums in stepper.gradient_sums.items()},
            self._probe.squares(client) if self._probe else {},
            changes,
        )

    def _all_start_from(self, name: str, values: Array) -> bool:
        # By value, since whether two tasks share an array depends on the engine.
        starts = (lesson.weights[name] for lesson in self._lessons)
        return all(start is values or np.array_equal(start, values) for start in starts)

    def _stacked(self, name: str, arrays: list[Array]) -> Tensor:
        """Convolution kernels have their channels last."""
        shape, dtype, device = arrays[0].shape, self._runner.tensor(name).dtype, self._runner.device
        layout = (0, 1, 3, 4, 2) if len(shape) == 4 else range(len(shape) + 1)
        stacked = torch.empty_permuted((len(arrays), *shape), tuple(layout), dtype=dtype, device=device)
        if all(values is arrays[0] for values in arrays):
            return stacked.copy_(to_tensor(arrays[0]))
        for row, values in zip(stacked, arrays, strict=True):
            row.copy_(to_tensor(values))
        return stacked


def _padded(rows: Array, width: int) -> Array:
    """With copies of a real example, which cannot bring a NaN of their own."""
    return rows if len(rows) == width else np.concatenate([rows, rows[:1].repeat(width - len(rows), 0)])


def _side_by_side(lessons: Sequence[Lesson]) -> Lesson:
    """The first lesson with everyone's adjustments and moments. An array that all share stays single."""

    def stacked(each: list[Tensors]) -> Tensors:
        return {
            name: first if all(own[name] is first for own in each) else np.stack([own[name] for own in each])
            for name, first in each[0].items()
        }

    first = lessons[0]
    fields = ("shift", "step_shift", "masks", *(["anchor"] if first.adjustments.pull else []))
    asked = {field: stacked([getattr(lesson.adjustments, field) for lesson in lessons]) for field in fields}
    state = {
        slot: tensors if slot == STEP_COUNT else stacked([lesson.optimizer_state[slot] for lesson in lessons])
        for slot, tensors in first.optimizer_state.items()
    }
    return replace(first, adjustments=replace(first.adjustments, **asked), optimizer_state=state)  # type: ignore[arg-type]

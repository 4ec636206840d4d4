"""The one client function: decode > rules adjust > train > change and side data > encode.

It changes nothing. What the client should remember comes back as edits, which are provisional: they are
applied only once the server has accepted the reply.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from covey.core import messages, seeds
from covey.core.batches import batch_sizes, training_batches
from covey.core.examples import Examples
from covey.core.learner import OPERATIONS_PER_MULTIPLY_ADD, Adjustments, Costed, Learner, Lesson, Trained
from covey.core.messages import Reply, Task
from covey.core.packing import RAW, from_plain, pack, plain, present, unpack
from covey.core.plan import Plan
from covey.core.regions import Patch, Patches
from covey.core.schema import Schema, Tensors
from covey.core.slots.rule import Briefing, Reduction
from covey.core.slots.view import Projection

State = Mapping[str, Tensors]  # by slot, in the full model's coordinates
Edits = dict[str, Patches]

_OPTIMIZER = "optimizer/"


@dataclass(frozen=True)
class Finished:
    reply: Reply
    edits: Edits


def perform(
    plan: Plan, schema: Schema, learner: Learner, task: Task, examples: Examples, state: State
) -> Finished:
    """`state` is the client's as of `task.last_accepted`."""
    local, sides = plan.local, plan.side_data(schema)
    projection = plan.view.projection(schema, from_plain(task.fields, messages.SELECTION))
    start = unpack(plan.downlink, projection, task.fields, messages.WEIGHTS, schema.trainable)
    buffers = unpack(RAW, projection, task.fields, messages.BUFFERS, schema.buffers)
    sizes = batch_sizes(len(examples), local, schema.needs_pairs)

    adjustments, briefings = Adjustments(anchor=start), {}
    for rule in plan.rules:
        received, memory = {}, {}
        if (side := sides.get(rule.name)) and side.sent_down:
            received = unpack(plan.downlink, projection, task.fields, rule.name, side.tensors)
        if side and side.reduction is Reduction.POPULATION_MEAN:
            memory = projection.project_all(state.get(rule.name, {})) or {
                name: np.zeros_like(start[name]) for name in side.tensors
            }
        briefings[rule.name] = Briefing(local, task.lr, len(sizes), received, memory)
        rule.adjust(briefings[rule.name], adjustments)

    trained = learner.train(
        Lesson(
            weights=start | buffers,
            batches=training_batches(examples, sizes, local, seeds.stream(task.seed, "batches")),
            local=local,
            lr=task.lr,
            seed=seeds.derive(task.seed, "learner"),
            adjustments=adjustments,
            optimizer_state=_kept_optimizer(state, projection),
        )
    )

    edits = _optimizer_edits(trained, projection)
    # Divergence is for the server to report, not for NumPy to warn about.
    with np.errstate(all="ignore"):
        change = {
            name: np.asarray(np.subtract(trained.weights[name], old, dtype=old.dtype, order="C"))
            for name, old in start.items()
        }
        fields = {
            messages.CHANGE: pack(plan.uplink, schema, change, seeds.derive(task.seed, messages.CHANGE)),
            messages.BUFFERS: pack(RAW, schema, {name: np.array(trained.weights[name]) for name in buffers}),
        }
        for rule in plan.rules:
            if side := sides.get(rule.name):
                report = rule.report(briefings[rule.name], change)
                fields[rule.name] = pack(plan.uplink, schema, report, seeds.derive(task.seed, rule.name))
                if memory := briefings[rule.name].memory:
                    # By what the server will decode, or the two ends would drift apart.
                    sent = unpack(plan.uplink, projection, fields, rule.name, side.tensors)
                    edits[rule.name] = projection.lift_all({name: memory[name] + sent[name] for name in sent})
        if local.log_batches:
            series = {"loss": trained.losses, "accuracy": trained.correct / sizes}
            fields[messages.BATCHES] = plain({name: row.astype(np.float32) for name, row in series.items()})
        reply = Reply(
            task=task.id,
            examples=len(examples),
            steps=len(sizes),
            operations=training_operations(learner, projection, sum(sizes)),
            loss=float(np.average(trained.losses, weights=sizes)),
            accuracy=float(trained.correct.sum() / sum(sizes)),
            fields=present(fields),
        )
    return Finished(reply, edits)


def training_operations(model: Costed, projection: Projection, examples: int) -> float:
    shapes = {name: projection.shape(name) for name in projection.schema.trainable}
    return OPERATIONS_PER_MULTIPLY_ADD * model.multiply_adds(shapes) * examples


def edited(state: State, edits: Edits, schema: Schema) -> State:
    """The state once a reply is accepted."""
    result = {slot: dict(tensors) for slot, tensors in state.items()}
    for slot, patches in edits.items():
        tensors = result.setdefault(slot, {})
        for name, patch in patches.items():
            tensors[name] = patch.region.replaced(tensors.get(name), patch.values, schema[name].shape)
    return result


def _kept_optimizer(state: State, projection: Projection) -> dict[str, Tensors]:
    # A view cuts moments as it cuts weights, but not a step count, which has no axes.
    return {
        slot.removeprefix(_OPTIMIZER): {
            name: projection.project(name, values) if values.ndim else values
            for name, values in tensors.items()
        }
        for slot, tensors in state.items()
        if slot.startswith(_OPTIMIZER)
    }


def _optimizer_edits(trained: Trained, projection: Projection) -> Edits:
    return {
        _OPTIMIZER + slot: {
            name: projection.lift(name, values.copy()) if values.ndim else Patch(values.copy())
            for name, values in tensors.items()
        }
        for slot, tensors in trained.optimizer_state.items()
    }

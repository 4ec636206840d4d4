"""The weights and side data in a task: whole, or as changes against what the client already holds.

What a client holds is what it decoded in its last accepted task. The server's driver works out the same
arrays from the same message with `read`, and each change is taken against those. So an error in one download
is part of the next one's change, and never adds up.
"""

from dataclasses import dataclass

import numpy as np

from covey.core import messages, seeds
from covey.core.memory import Edits, State, whole
from covey.core.messages import HELD, SELECTION, Fields, InvalidMessage
from covey.core.packing import pack, plain, unpack
from covey.core.plan import Plan
from covey.core.schema import Schema, Tensors
from covey.core.slots.view import Projection, Selection, digest


@dataclass(frozen=True)
class Download:
    tensors: dict[str, Tensors]  # by field
    edits: Edits


def continues(plan: Plan, selection: Selection, state: State) -> bool:
    """Whether changes can be sent. After another slice, mask or sketch, the client starts afresh."""
    return plan.downlink_changes and HELD in state and int(state[HELD][SELECTION]) == digest(selection)


def write(plan: Plan, schema: Schema, tensors: dict[str, Tensors], held: State | None, seed: int) -> Fields:
    fields: Fields = {} if held is None else {HELD: plain(held[HELD])}
    for field, values in tensors.items():
        if held is not None:
            values = {name: np.asarray(new - held[f"{HELD}/{field}"][name]) for name, new in values.items()}
        codec = plan.downlink.dense if held is None else plan.downlink
        fields[field] = pack(codec, schema, values, seeds.derive(seed, field))
    return fields


def read(plan: Plan, projection: Projection, selection: Selection, fields: Fields, state: State) -> Download:
    changes = HELD in fields
    if changes and not continues(plan, selection, state):
        raise InvalidMessage("the task's changes are against a model that this client does not hold")
    names = {rule: side.tensors for rule, side in plan.side_data(projection.schema).items() if side.sent_down}
    tensors = {}
    for field, expected in ({messages.WEIGHTS: projection.schema.trainable} | names).items():
        values = unpack(
            plan.downlink if changes else plan.downlink.dense, projection, fields, field, expected
        )
        if changes:
            values = {
                name: np.asarray(state[f"{HELD}/{field}"][name] + more) for name, more in values.items()
            }
        tensors[field] = values
    if not plan.downlink_changes:
        return Download(tensors, {})
    # Copies, since a decoded array may be a window on the whole message.
    kept = {
        f"{HELD}/{field}": {n: np.array(v) for n, v in values.items()} for field, values in tensors.items()
    }
    kept[HELD] = {SELECTION: np.array(digest(selection))}
    return Download(tensors, {slot: whole(arrays) for slot, arrays in kept.items()})

"""What a run started from, kept so that a resume can refuse changed data, settings or a changed model."""

import json
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from covey.core.examples import Array
from covey.core.learner import same_outputs
from covey.core.plan import Plan
from covey.core.schema import Schema, Tensors
from covey.errors import InputError, require
from covey.runs.folder import RunFolder
from covey.runs.settings import NETWORK, PLACEMENT, STOPS, Settings
from covey.runs.trees import load_tree

CHANGEABLE = (
    *STOPS,
    *PLACEMENT,
    "eval_every",
    "conformal",
    "baselines",
    *(n for n in NETWORK if n not in ("input_shape", "classes")),
)
# A path may move, and an object may replace it: what they hold is compared instead.
LOCATIONS = ("data", "model", "fleet", "loss")
_START_ANEW = "A run must continue as it began: undo the change, or start a new run."


@dataclass(frozen=True)
class Identity:
    settings: dict[str, Any]
    data: str
    fleet: str
    parts: dict[str, str]
    tensors: dict[str, str]
    weights: Tensors  # the starting ones
    outputs: Array  # of those weights, on the first examples

    def require_same_inputs(
        self, settings: Settings, data: str, fleet: str, plan: Plan, schema: Schema
    ) -> None:
        for name, value in json.loads(json.dumps(settings.flat())).items():
            # A setting that did not exist when the run began has its default, which changes nothing.
            before = self.settings.get(name, value)
            if name not in (*CHANGEABLE, *LOCATIONS) and value != before:
                raise InputError(f"The setting {name} was {before!r} and is now {value!r}. {_START_ANEW}")
        require(data == self.data, f"The data has changed since the run began. {_START_ANEW}")
        require(fleet == self.fleet, f"The fleet has changed since the run began. {_START_ANEW}")
        parts = outline(plan)
        for place, before in self.parts.items():
            after = parts.get(place)
            require(
                before == after, f"The plan has changed: {place} was {before} and is {after}. {_START_ANEW}"
            )
        now = described(schema)
        for name in self.tensors | now:
            before, after = self.tensors.get(name, "absent"), now.get(name, "absent")
            require(
                before == after, f"The model has changed: {name} was {before} and is {after}. {_START_ANEW}"
            )

    def require_same_outputs(self, outputs: Array, schema: Schema) -> None:
        require(
            same_outputs(outputs, self.outputs, schema.narrowest_itemsize),
            f"The model has changed: it computes other outputs from the same weights. {_START_ANEW}",
        )


def original_weights(earlier: RunFolder, schema: Schema) -> Tensors:
    identity = Identity(**load_tree(earlier.start))
    require(identity.tensors == described(schema), f"{earlier.path} trained another model. Use the same one.")
    return identity.weights


def described(schema: Schema) -> dict[str, str]:
    return {name: f"{spec.role} {spec.dtype} {list(spec.shape)}" for name, spec in schema.tensors.items()}


def outline(part: Any, place: str = "plan") -> dict[str, str]:
    """Each part's kind and values, by place. The local work is left to the settings, which cover it."""
    inner: dict[Any, Any] = {}
    if isinstance(part, tuple):
        label, inner = f"{len(part)} long", dict(enumerate(part))
    elif is_dataclass(part):
        label = type(part).__name__
        inner = {field.name: getattr(part, field.name) for field in fields(part) if field.name != "local"}
    elif isinstance(part, int | float):
        label = str(float(part))
    else:
        label = (
            str(part) if isinstance(part, str | None) else "code" if callable(part) else type(part).__name__
        )
    places = {place: label}
    for key, item in inner.items():
        places |= outline(item, f"{place}.{key}")
    return places

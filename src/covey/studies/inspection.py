"""Builds a run without training it, to learn what it starts from and whether a stored run is the same one."""

import hashlib
import inspect
import json
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal

from covey.api.experiment import prepare_experiment
from covey.api.groundwork import Groundwork, lay_groundwork
from covey.api.request import Request
from covey.core.schema import Tensors
from covey.data.arrays.lazy import digest
from covey.errors import InputError, require
from covey.runs.configuration import Values, read_settings
from covey.runs.folder import RunFolder
from covey.runs.identity import Identity
from covey.runs.settings import NAMES, NETWORK, PLACEMENT, Settings
from covey.runs.trees import load_tree

_LIMITS = ("rounds", "max_seconds", "max_megabytes")
MOVABLE = ("data", "model", "fleet")  # what they hold is compared instead


@dataclass(frozen=True)
class Start:
    settings: Values  # resolved
    data: str
    fleet: str
    weights: str
    code: str  # of the user's own loss and parts
    measure: Literal["accuracy", "loss"]
    tested: bool  # whether the server has a test set
    notices: tuple[str, ...]
    extends: bool = False  # whether the stored run stops sooner than this one


def inspected(request: Request, stored: RunFolder | None = None) -> Start:
    """Raises InputError for whatever would refuse the run, and if `stored` holds a different one."""
    ground = lay_groundwork(prepare_experiment(request), None)
    start = start_of(ground)
    if not (stored and stored.config.exists()):
        return start
    extends = _require_same_settings(stored, start.settings)
    if stored.start.exists():
        _require_same_start(stored, ground)
    return replace(start, extends=extends)


def start_of(ground: Groundwork) -> Start:
    """Raises InputError for whatever would refuse the run."""
    experiment, data, identity = ground.experiment, ground.experiment.data, ground.identity
    memory = experiment.fleet.memory_bytes(data.clients)
    ground.server(data.sizes, experiment.fleet, memory, None)
    ground.notices(memory)
    return Start(
        json.loads(json.dumps(experiment.settings.flat())),
        identity.data,
        identity.fleet,
        _digest(identity.weights),
        hashlib.sha256("".join(_own_code(experiment.plan)).encode()).hexdigest(),
        "accuracy" if data.classes else "loss",
        bool(data.test),
        data.notices,
    )


def changed(folder: RunFolder, difference: str) -> InputError:
    return InputError(
        f"{folder.path} holds a run {difference}. Rename the plan, choose another --out, or delete that run."
    )


def _require_same_settings(folder: RunFolder, now: Values) -> bool:
    """Gives whether a limit was raised, which leaves the rounds so far as they are."""
    stored, extends = read_settings(folder.config), False
    defaults = json.loads(json.dumps(Settings().flat()))
    for name, value in now.items():
        before = stored.get(name, defaults[name] if name in NAMES else None)
        if name in (*PLACEMENT, *NETWORK, *MOVABLE) or before == value:
            continue
        raised = name in _LIMITS and before and (value is None or value > before)
        if not raised or (name == "rounds" and now["lr_schedule"] == "cosine"):
            raise changed(folder, f"in which {name} was {before!r}, and it is now {value!r}")
        extends = True
    return extends


def _require_same_start(folder: RunFolder, ground: Groundwork) -> None:
    before, now = Identity(**load_tree(folder.start)), ground.identity
    for difference, same in (
        ("on other data", before.data == now.data),
        ("on another fleet", before.fleet == now.fleet),
        ("of other parts", all(now.parts.get(place) == part for place, part in before.parts.items())),
        ("of another model", before.tensors == now.tensors),
        ("from other starting weights", _digest(before.weights) == _digest(now.weights)),
    ):
        require(same, str(changed(folder, difference)))
    try:
        before.require_same_outputs(now.outputs, ground.schema)
    except InputError:
        raise changed(folder, "of a model that computed other outputs") from None


def _digest(weights: Tensors) -> str:
    each = [(name, digest(values.reshape(-1))) for name, values in sorted(weights.items())]
    return hashlib.sha256(repr(each).encode()).hexdigest()


def _own_code(part: Any) -> Iterator[str]:
    """Compiled code, and not source, since a function from a notebook has none in another process."""
    if isinstance(part, tuple | list):
        inner = list(part)
    elif inspect.iscode(part):
        yield f"{part.co_code.hex()}{part.co_names}"
        inner = list(part.co_consts)
    elif inspect.isfunction(part) and not part.__module__.startswith("covey."):
        cells = [cell.cell_contents for cell in part.__closure__ or ()]
        inner = [part.__code__, part.__defaults__, *(c for c in cells if isinstance(c, int | float | str))]
    elif is_dataclass(part):
        own = () if type(part).__module__.startswith("covey.") else sorted(vars(type(part)).items())
        inner = [value for name, value in own if inspect.isfunction(value) and not name.startswith("__")]
        values = (getattr(part, field.name) for field in fields(part))
        inner += [value for value in values if not isinstance(value, int | float | str)]
    else:
        inner = []
        yield repr(part) if isinstance(part, int | float | str) else ""
    for item in inner:
        yield from _own_code(item)

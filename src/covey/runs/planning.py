"""Turns settings into a plan, and reads a plan's choices back as settings."""

import inspect
import math
import os
from dataclasses import fields, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from covey.algorithms import Recipe
from covey.core.local import Local
from covey.core.plan import Plan
from covey.core.rates import Cosine, HalfLife, LrSchedule, Milestones
from covey.core.slots.merge import Staleness
from covey.core.slots.schedule import Schedule
from covey.core.slots.view import Full, View
from covey.errors import InputError, require, unknown
from covey.parts import (
    Buffered,
    Channels,
    DriftDiversity,
    Fitting,
    Given,
    Hinge,
    Mask,
    Named,
    Polynomial,
    Rounds,
    Static,
    SyntheticShuffle,
    Tiers,
)
from covey.parts.shuffling import DEFAULT_STEPS
from covey.runs.compact import read_compact
from covey.runs.folder import RunFolder
from covey.runs.settings import Settings

_DEFAULT_PER_ROUND = 10
_STALENESS: dict[str, type[Staleness]] = {"constant": Staleness, "polynomial": Polynomial, "hinge": Hinge}
_LR_SCHEDULES = {LrSchedule: "constant", Milestones: "step", Cosine: "cosine", HalfLife: "half-life"}
_SHUFFLE = {
    "synthetic_samples": "samples",
    "synthetic_sharing": "sharing",
    "train_on": "train_on",
    "generator_steps": "steps",
    "generator_share": "fit_on",
    "sampling_steps": "sampling_steps",
    "near_copy": "near_copy",
}
# The fields of Local that are settings under the same name.
_LOCAL = tuple(f.name for f in fields(Local) if f.name not in ("epochs", "steps", "lr_schedule"))


def build_plan(settings: Settings, recipe: Recipe, clients: int) -> Plan:
    require(
        settings.local_epochs is None or settings.local_steps is None,
        "Local work is given in both epochs and steps. Keep either local_epochs or local_steps.",
    )
    local = Local(
        epochs=settings.local_epochs or 1,
        steps=settings.local_steps,
        lr_schedule=_lr_schedule(settings),
        **{name: getattr(settings, name) for name in _LOCAL},
    )
    arguments = dict(settings.options)
    if "per_round" in inspect.signature(recipe).parameters:
        arguments["per_round"] = _cohort(settings.per_round, clients)
    plan = recipe(local, **arguments)
    require(isinstance(plan, Plan), f"A recipe must return a Plan, not {type(plan).__name__}.")
    changes: dict[str, Any] = {
        "schedule": _schedule(settings, plan.schedule),
        "view": _view(settings, plan.view),
    }
    replies = (settings.rounds or math.inf) * plan.schedule.per_round
    require(
        getattr(changes["schedule"], "buffer", 1) <= replies,
        f"The run ends after {replies} replies, before its buffer fills. Lower buffer, or raise --rounds.",
    )
    if settings.weighting is not None:
        changes["weighting"] = settings.weighting
    if settings.server_lr is not None:
        changes["optimizer"] = replace(plan.optimizer, lr=settings.server_lr)
    if settings.staleness is not None:
        require(hasattr(plan.merge, "staleness"), f"The merge of {settings.algorithm} has no staleness.")
        changes["merge"] = replace(plan.merge, staleness=_staleness(settings.staleness))  # type: ignore[call-arg]
    if settings.drift_diversity and DriftDiversity() not in plan.rules:
        require(
            getattr(changes["schedule"], "buffer", plan.schedule.per_round) > 1,
            "drift_diversity compares a step's replies, and each step has one. Raise buffer or per_round.",
        )
        changes["rules"] = (*plan.rules, DriftDiversity())
    return replace(plan, **changes, stages=(*plan.stages, *_shuffle(settings)))


def ready_made_path(settings: Settings) -> bool:
    return settings.synthetic is not None and settings.synthetic.lower() not in DEFAULT_STEPS


def plan_settings(plan: Plan) -> dict[str, Any]:
    """The settings that say what this plan does. A part of the user's own has none, and gives None."""
    schedule, local, decay = plan.schedule, plan.local, plan.local.lr_schedule
    return {
        "per_round": schedule.per_round,
        "schedule": {Rounds: "rounds", Buffered: "buffered"}.get(type(schedule)),
        "buffer": getattr(schedule, "buffer", None),
        "deadline": schedule.deadline,
        "over_select": getattr(schedule, "over_select", None),
        "staleness": _spelled(getattr(plan.merge, "staleness", None)),
        "weighting": plan.weighting,
        "server_lr": plan.optimizer.lr,
        **_view_settings(plan.view),
        "local_epochs": None if local.steps else local.epochs,
        "local_steps": local.steps,
        "lr_schedule": _LR_SCHEDULES.get(type(decay)),
        "milestones": decay.after if isinstance(decay, Milestones) else (),
        "gamma": decay.gamma if isinstance(decay, Milestones) else Milestones.gamma,
        "half_life": decay.rounds if isinstance(decay, HalfLife) else None,
        **{name: getattr(local, name) for name in _LOCAL},
    }


def _view(settings: Settings, own: View) -> View:
    if settings.mask_from:
        require(
            isinstance(own, Full) or isinstance(getattr(own, "pruner", None), Static),
            f"mask_from fixes the mask, and {settings.algorithm} chooses its own view. Use static-prune.",
        )
        own = Mask(Given(read_compact(RunFolder.existing(Path(settings.mask_from)).compact)[1]))
    if not isinstance(own, Channels):
        for name in _view_settings(own):
            require(
                not getattr(settings, name),
                f"{name} belongs to sub-models, which {settings.algorithm} has none of. Drop it, or use an "
                "algorithm such as asyncdrop or heterofl.",
            )
        return own
    width = own.width
    if settings.width is not None:
        width = Fitting(settings.target_seconds) if settings.width == "auto" else Tiers(settings.width)
    require(settings.width == "auto" or not settings.target_seconds, "target_seconds needs width=auto too.")
    return replace(
        own,
        width=width,
        layers=Named(settings.cut) if settings.cut else own.layers,
        rescale=settings.rescale or own.rescale,
        statistics=settings.statistics or own.statistics,
    )


def _view_settings(view: View) -> dict[str, Any]:
    width = getattr(view, "width", None)
    return {
        "width": "auto" if isinstance(width, Fitting) else getattr(width, "widths", None),
        "target_seconds": getattr(width, "seconds", None),
        "cut": getattr(getattr(view, "layers", None), "names", ()),
        "rescale": getattr(view, "rescale", None),
        "statistics": getattr(view, "statistics", None),
    }


def _shuffle(settings: Settings) -> list[SyntheticShuffle]:
    if settings.synthetic is None:
        for name in _SHUFFLE:
            unchanged = getattr(settings, name) == Settings.model_fields[name].default
            require(unchanged, f"{name} belongs to synthetic shuffling. Add --set synthetic=vae, or drop it.")
        return []
    source: Any = "ready-made" if ready_made_path(settings) else settings.synthetic.lower()
    require(
        source != "ready-made" or os.path.exists(settings.synthetic),
        f"synthetic is vae, diffusion or the path of ready-made samples, not {settings.synthetic}.",
    )
    return [SyntheticShuffle(source, **{field: getattr(settings, name) for name, field in _SHUFFLE.items()})]


def _cohort(per_round: float | None, clients: int) -> int:
    if per_round is None:
        return min(_DEFAULT_PER_ROUND, clients)
    if isinstance(per_round, int):
        return per_round
    return max(int(clients * Fraction(str(per_round))), 1)  # in floating point, 100 × 0.29 is below 29


def _schedule(settings: Settings, own: Schedule) -> Schedule:
    kind = settings.schedule or ("buffered" if settings.buffer else None)
    schedule = own
    if kind == "rounds" and not isinstance(own, Rounds):
        schedule = Rounds(own.per_round, deadline=own.deadline)
    elif kind == "buffered" and not isinstance(own, Buffered):
        schedule = Buffered(own.per_round, deadline=own.deadline)
    for name, needs in (("deadline", ""), ("buffer", "buffered"), ("over_select", "rounds")):
        value = getattr(settings, name)
        if value is not None and hasattr(schedule, name):
            schedule = replace(schedule, **{name: value})
        elif value:
            raise InputError(
                f"{name} belongs to schedule={needs}, which this plan lacks. Set it, or drop {name}."
            )
    return schedule


def _lr_schedule(settings: Settings) -> LrSchedule:
    given = {"step": settings.milestones, "half-life": settings.half_life}
    implied = next((kind for kind, value in given.items() if value), "constant")
    kind = settings.lr_schedule or implied
    for other, name in (("step", "milestones"), ("half-life", "half_life")):
        require(kind == other or not given[other], f"{name} does not apply to lr_schedule={kind}. Drop one.")
    require(
        kind == "step" or settings.gamma == Milestones.gamma, "gamma needs milestones. Set them, or drop it."
    )
    if kind == "step":
        return Milestones(settings.milestones, settings.gamma)
    if kind == "half-life":
        require(settings.half_life, "lr_schedule=half-life needs half_life, in rounds.")
        return HalfLife(settings.half_life or 0)
    if kind == "cosine":
        require(settings.rounds, "lr_schedule=cosine needs --rounds, over which it decays.")
        return Cosine(settings.rounds or 0)
    return LrSchedule()


def _staleness(spec: str) -> Staleness:
    kind, *numbers = spec.lower().replace(",", ":").split(":")
    if kind not in _STALENESS:
        raise unknown("staleness", kind, _STALENESS)
    try:
        return _STALENESS[kind](*map(float, numbers))
    except InputError:
        raise
    except (TypeError, ValueError):
        raise InputError(
            f"staleness cannot be {spec!r}. Write constant, polynomial:0.5 or hinge:10:4."
        ) from None


def _spelled(staleness: Staleness | None) -> str | None:
    for name, kind in _STALENESS.items():
        if type(staleness) is kind:
            return ":".join([name, *(repr(float(value)) for value in vars(staleness).values())])
    return None

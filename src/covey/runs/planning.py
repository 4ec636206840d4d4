"""Turns settings into a plan, and reads a plan's choices back as settings."""

import math
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from covey.algorithms import Recipe
from covey.core.local import Local, OwnLoss
from covey.core.plan import Plan
from covey.core.rates import Cosine, HalfLife, LrSchedule, Milestones
from covey.core.shares import floor_share
from covey.core.slots.part import Incompatible
from covey.core.slots.schedule import Schedule
from covey.core.slots.view import Full, View
from covey.errors import InputError, require
from covey.parts import (
    Averaging,
    Buffered,
    Channels,
    DriftDiversity,
    Fitting,
    Given,
    LogitAdjustment,
    Mask,
    Named,
    Pace,
    Poisson,
    Privacy,
    Rounds,
    Static,
    SyntheticShuffle,
    Tiers,
)
from covey.parts.shuffling import DEFAULT_STEPS
from covey.runs import spelling
from covey.runs.compact import read_compact
from covey.runs.folder import RunFolder
from covey.runs.recipes import cooked
from covey.runs.settings import ELSEWHERE, Settings

_DEFAULT_PER_ROUND = 10
_SCHEDULES: dict[str, type[Schedule]] = {"rounds": Rounds, "buffered": Buffered, "poisson": Poisson}
_PRIVACY = {"epsilon": "epsilon", "noise": "noise", "delta": "delta", "privacy_clip": "clip"}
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


def build_plan(settings: Settings, recipe: Recipe, clients: int, own_loss: OwnLoss | None = None) -> Plan:
    require(
        settings.local_epochs is None or settings.local_steps is None,
        "Local work is given in both epochs and steps. Keep either local_epochs or local_steps.",
    )
    same = {name: getattr(settings, name) for name in _LOCAL}
    same["loss"] = own_loss or settings.loss
    local = Local(
        epochs=settings.local_epochs or 1,
        steps=settings.local_steps,
        lr_schedule=_lr_schedule(settings),
        **same,
    )
    plan = cooked(recipe, local, _cohort(settings.per_round, clients), settings.options)
    privacy = _privacy(settings, plan.privacy)
    changes: dict[str, Any] = {
        "schedule": _schedule(settings, plan.schedule, private=privacy is not None),
        "view": _view(settings, spelling.part("view", settings.view) if settings.view else plan.view),
        "merge": spelling.part("merge", settings.merge) if settings.merge else plan.merge,
        "optimizer": plan.optimizer,
        "privacy": privacy,
        "send_frozen": plan.send_frozen if settings.send_frozen is None else settings.send_frozen,
        **_codecs(settings, plan),
    }
    if settings.server_optimizer:
        changes["optimizer"] = spelling.part("server_optimizer", settings.server_optimizer)
    if settings.local_layers:
        changes["local_layers"] = spelling.local_layers(settings.local_layers)
    replies = (settings.rounds or math.inf) * plan.schedule.per_round
    require(
        getattr(changes["schedule"], "buffer", 1) <= replies,
        f"The run ends after {replies} replies, before its buffer fills. Lower buffer, or raise --rounds.",
    )
    if settings.weighting is not None:
        changes["weighting"] = settings.weighting
    if settings.server_lr is not None:
        changes["optimizer"] = replace(changes["optimizer"], lr=settings.server_lr)
    if settings.staleness is not None:
        require(
            hasattr(changes["merge"], "staleness"), f"The merge of {settings.algorithm} has no staleness."
        )
        changes["merge"] = replace(changes["merge"], staleness=spelling.part("staleness", settings.staleness))
    if settings.pace is not None:
        changes["pace"] = Pace(settings.pace) if settings.pace else None
    if settings.averaging is not None:
        changes["averaging"] = Averaging(settings.averaging) if settings.averaging else None
    rules = list(plan.rules)
    if settings.logit_adjustment is not None:
        place = next((n for n, rule in enumerate(rules) if isinstance(rule, LogitAdjustment)), len(rules))
        rules[place : place + 1] = (
            [LogitAdjustment(settings.logit_adjustment)] if settings.logit_adjustment else []
        )
    if settings.drift_diversity and DriftDiversity() not in plan.rules:
        require(
            changes["schedule"].step_replies > 1,
            "drift_diversity compares a step's replies, and each step has one. Raise buffer or per_round.",
        )
        rules.append(DriftDiversity())
    return replace(plan, **changes, rules=rules, stages=(*plan.stages, *_shuffle(settings)))


def ready_made_path(settings: Settings) -> bool:
    return settings.synthetic is not None and settings.synthetic.lower() not in DEFAULT_STEPS


def plan_settings(plan: Plan) -> dict[str, Any]:
    """The settings that say what this plan does. A part of the user's own has none, and gives None."""
    schedule, local, decay = plan.schedule, plan.local, plan.local.lr_schedule
    return {
        "per_round": schedule.per_round,
        "schedule": {kind: name for name, kind in _SCHEDULES.items()}.get(type(schedule)),
        "buffer": getattr(schedule, "buffer", None),
        "deadline": schedule.deadline,
        "over_select": getattr(schedule, "over_select", None),
        "staleness": spelling.spelled_staleness(getattr(plan.merge, "staleness", None)),
        "weighting": plan.weighting,
        "server_lr": plan.optimizer.lr,
        "error_feedback": plan.error_feedback,
        "downlink_changes": plan.downlink_changes,
        **{name: getattr(plan.privacy, field, None) for name, field in _PRIVACY.items()},
        **_view_settings(plan.view),
        "local_epochs": None if local.steps else local.epochs,
        "local_steps": local.steps,
        "lr_schedule": _LR_SCHEDULES.get(type(decay)),
        "milestones": decay.after if isinstance(decay, Milestones) else (),
        "gamma": decay.gamma if isinstance(decay, Milestones) else Milestones.gamma,
        "half_life": decay.rounds if isinstance(decay, HalfLife) else None,
        "send_frozen": plan.send_frozen,
        "pace": plan.pace.exponent if plan.pace else 0.0,
        "logit_adjustment": next((r.tau for r in plan.rules if isinstance(r, LogitAdjustment)), 0.0),
        "averaging": plan.averaging.share if plan.averaging else 0.0,
        **{name: value for name in _LOCAL if not callable(value := getattr(local, name))},
    }


def _codecs(settings: Settings, plan: Plan) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for link, memory in (("uplink", "error_feedback"), ("downlink", "downlink_changes")):
        if spec := getattr(settings, link):
            codec = changes[link] = spelling.codec(link, spec)
            changes[memory] = codec.dense is not codec
        if getattr(settings, memory) is not None:
            changes[memory] = getattr(settings, memory)
    return changes


def _privacy(settings: Settings, own: Privacy | None) -> Privacy | None:
    given = {field: v for name, field in _PRIVACY.items() if (v := getattr(settings, name)) is not None}
    if own is None and not (settings.epsilon or settings.noise):
        require(
            not given, "delta and privacy_clip belong to privacy. Set epsilon or noise too, or drop them."
        )
        return None
    if settings.weighting == "examples":
        raise Incompatible(
            "Privacy", "weighting=examples", "Each client must count alike. Use weighting=uniform."
        )
    return Privacy(**given) if own is None else replace(own, **given)


def _view(settings: Settings, own: View) -> View:
    if settings.mask_from:
        require(
            isinstance(own, Full) or isinstance(getattr(own, "pruner", None), Static),
            f"mask_from fixes the mask, and {settings.algorithm} chooses its own view. Use static-prune.",
        )
        remote = settings.mask_from == ELSEWHERE  # a site gets the mask in its tasks
        own = Mask(
            Given({} if remote else read_compact(RunFolder.existing(Path(settings.mask_from)).compact)[1])
        )
    if not isinstance(own, Channels):
        for name in _view_settings(own):
            require(
                not getattr(settings, name),
                f"{name} belongs to sub-models, which {settings.algorithm} has none of. Drop it, or use "
                "view=channels or an algorithm such as heterofl. A plan has one view, so neither goes on top "
                "of a sketch or a mask.",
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
        source != "ready-made" or os.path.exists(settings.synthetic) or settings.synthetic == source,
        f"synthetic is vae, diffusion or the path of ready-made samples, not {settings.synthetic}.",
    )
    return [SyntheticShuffle(source, **{field: getattr(settings, name) for name, field in _SHUFFLE.items()})]


def _cohort(per_round: float | None, clients: int) -> int:
    if per_round is None:
        return min(_DEFAULT_PER_ROUND, clients)
    if isinstance(per_round, int):
        return per_round
    return max(floor_share(clients, per_round), 1)


def _schedule(settings: Settings, own: Schedule, private: bool) -> Schedule:
    kind = settings.schedule or ("buffered" if settings.buffer else None)
    if private and kind is None and type(own) is Rounds and not (own.over_select or settings.over_select):
        kind = "poisson"
    schedule = own
    if kind and not isinstance(own, _SCHEDULES[kind]):
        schedule = _SCHEDULES[kind](own.per_round, deadline=own.deadline)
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

"""Algorithms in which each client trains a narrower slice of the network."""

from typing import Literal

from covey.core.local import Local
from covey.core.plan import Plan
from covey.errors import require
from covey.parts import (
    Buffered,
    Channels,
    Fitting,
    Mix,
    Named,
    Prefix,
    Random,
    Ranked,
    Rolling,
    Rounds,
    Tiers,
)
from covey.parts.channels import Rescale
from covey.parts.choices import Choice, Memory, Order

Widths = tuple[float, ...] | Literal["auto"]


def asyncdrop(
    local: Local,
    *,
    per_round: int,
    alpha: float = 0.5,
    width: Widths = (0.75,),
    target_seconds: float | None = None,
    cut: tuple[str, ...] = (),
    rescale: Rescale = "linear",
) -> Plan:
    """FedAsync on a random slice for each task (Dun et al., AISTATS 2023)."""
    view = _view(Random(), width, target_seconds, cut, rescale, residual=False)
    return Plan(Buffered(per_round), local, view=view, merge=Mix(alpha))


def hetero_asyncdrop(
    local: Local,
    *,
    per_round: int,
    alpha: float = 0.5,
    memory: Memory = "long",
    order: Order = "descending",
    width: Widths = (0.75,),
    target_seconds: float | None = None,
    cut: tuple[str, ...] = (),
    rescale: Rescale = "linear",
) -> Plan:
    """AsyncDrop in which fast clients leave the channels that moved most to slow ones (Dun et al., 2023)."""
    view = _view(Ranked(memory, order), width, target_seconds, cut, rescale, residual=False)
    return Plan(Buffered(per_round), local, view=view, merge=Mix(alpha))


def heterofl(
    local: Local,
    *,
    per_round: int,
    width: Widths = (0.75,),
    target_seconds: float | None = None,
    cut: tuple[str, ...] = (),
    rescale: Rescale = "linear",
) -> Plan:
    """Each client trains the first channels of every layer (Diao et al., ICLR 2021)."""
    return Plan(Rounds(per_round), local, view=_view(Prefix(), width, target_seconds, cut, rescale))


def fedrolex(
    local: Local,
    *,
    per_round: int,
    width: Widths = (0.75,),
    target_seconds: float | None = None,
    cut: tuple[str, ...] = (),
    rescale: Rescale = "linear",
) -> Plan:
    """Each client trains a window of channels that moves on every round (Alam et al., NeurIPS 2022)."""
    return Plan(Rounds(per_round), local, view=_view(Rolling(), width, target_seconds, cut, rescale))


def _view(
    choice: Choice,
    width: Widths,
    seconds: float | None,
    cut: tuple[str, ...],
    rescale: Rescale,
    residual: bool = True,
) -> Channels:
    require(width == "auto" or seconds is None, "target_seconds belongs to width=auto. Set that too.")
    chosen = Fitting(seconds) if width == "auto" else Tiers(width)
    return Channels(choice, chosen, Named(cut) if cut else None, residual, rescale)

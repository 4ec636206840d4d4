"""Algorithms that counter the drift of clients whose data differs."""

from covey.core.local import Local
from covey.core.plan import Plan
from covey.errors import require
from covey.parts import Classifier, ControlVariates, DynamicRegulariser, Last, Named, Normalised, Rounds
from covey.parts.controls import Correction, Option


def scaffold(
    local: Local, *, per_round: int, option: Option = "ii", correction: Correction = "gradient"
) -> Plan:
    """Control variates on every trainable tensor (Karimireddy et al., ICML 2020)."""
    return Plan(Rounds(per_round), local, rules=[ControlVariates(option=option, correction=correction)])


def fedpvr(
    local: Local,
    *,
    per_round: int,
    head: tuple[str, ...] = (),
    head_layers: int | None = None,
    head_momentum: float | None = None,
) -> Plan:
    """SCAFFOLD on the classifier only, where clients drift most (Li et al., CVPR 2023)."""
    require(not head or head_layers is None, "Give the head by names or as head_layers, not both.")
    layers = Named(head) if head else Classifier() if head_layers is None else Last(head_layers)
    return Plan(Rounds(per_round), local, rules=[ControlVariates(layers, momentum=head_momentum)])


def feddyn(local: Local, *, per_round: int, beta: float = 0.01) -> Plan:
    """A penalty that moves each client's optimum to the common one (Acar et al., ICLR 2021)."""
    return Plan(Rounds(per_round), local, rules=[DynamicRegulariser(beta)])


def fednova(local: Local, *, per_round: int) -> Plan:
    """Averages the clients' changes per step taken (Wang et al., NeurIPS 2020)."""
    return Plan(Rounds(per_round), local, merge=Normalised())

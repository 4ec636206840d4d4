"""Algorithms in which no client waits for another."""

from covey.core.local import Local
from covey.core.plan import Plan
from covey.parts import Buffered, Mean, Mix, Polynomial, Proximal


def fedasync(local: Local, *, per_round: int, alpha: float = 0.5, mu: float = 0.0) -> Plan:
    """Blends each client's model in as it arrives (Xie et al., 2019)."""
    return Plan(Buffered(per_round), local, rules=[Proximal(mu)] if mu else [], merge=Mix(alpha))


def fedbuff(local: Local, *, per_round: int) -> Plan:
    """Steps on each buffer of changes, discounted by staleness (Nguyen et al., AISTATS 2022)."""
    schedule = Buffered(per_round, buffer=min(10, max(per_round // 2, 1)))
    return Plan(schedule, local, merge=Mean(Polynomial(0.5)), weighting="uniform")

"""Algorithms in which each client trains a narrower slice of the network."""

from covey.core.local import Local
from covey.core.plan import Plan
from covey.parts import Buffered, Channels, Mix, Prefix, Random, Ranked, Rolling, Rounds
from covey.parts.choices import Memory, Order


def asyncdrop(local: Local, *, per_round: int, alpha: float = 0.5) -> Plan:
    """FedAsync on a random slice for each task (Dun et al., AISTATS 2023)."""
    return Plan(Buffered(per_round), local, view=Channels(Random(), residual=False), merge=Mix(alpha))


def hetero_asyncdrop(
    local: Local, *, per_round: int, alpha: float = 0.5, memory: Memory = "long", order: Order = "descending"
) -> Plan:
    """AsyncDrop in which fast clients leave the channels that moved most to slow ones (Dun et al., 2023)."""
    view = Channels(Ranked(memory, order), residual=False)
    return Plan(Buffered(per_round), local, view=view, merge=Mix(alpha))


def heterofl(local: Local, *, per_round: int) -> Plan:
    """Each client trains the first channels of every layer (Diao et al., ICLR 2021)."""
    return Plan(Rounds(per_round), local, view=Channels(Prefix()))


def fedrolex(local: Local, *, per_round: int) -> Plan:
    """Each client trains a window of channels that moves on every round (Alam et al., NeurIPS 2022)."""
    return Plan(Rounds(per_round), local, view=Channels(Rolling()))

"""Covey's own plan for slow, uneven, poorly connected clients."""

from dataclasses import replace

from covey.algorithms.asynchronous import fedbuff
from covey.core.local import Local
from covey.core.plan import Plan
from covey.parts import Averaging, Channels, LogitAdjustment, Pace, Prefix, Quantised, Tiers, TopK


def edge(local: Local, *, per_round: int) -> Plan:
    """The start for weak devices: FedBuff with slices and steps to suit each one, and 4-bit messages."""
    return replace(
        fedbuff(local, per_round=per_round),
        view=Channels(Prefix(), Tiers([1, 0.5, 0.5, 0.5]), optional=True),
        pace=Pace(),
        rules=[LogitAdjustment()],
        downlink=Quantised(4),
        uplink=TopK(0.25, Quantised(4)),
        error_feedback=True,
        averaging=Averaging(),
    )

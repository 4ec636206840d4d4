"""Covey's own plan for slow, uneven, poorly connected clients."""

from covey.core.local import Local
from covey.core.plan import Plan
from covey.parts import (
    Averaging,
    Buffered,
    Channels,
    Classifier,
    ControlVariates,
    LogitAdjustment,
    Mean,
    Pace,
    Polynomial,
    Prefix,
    Quantised,
    Tiers,
    TopK,
)


def edge(local: Local, *, per_round: int) -> Plan:
    """The start for weak devices: asynchrony, slices and steps to suit each one, and small messages."""
    return Plan(
        Buffered(per_round, buffer=min(10, max(per_round // 3, 1))),
        local,
        # Unscaled, the other channels learn a correction to the prefix, and need not match it in size.
        view=Channels(Prefix(), Tiers([1, 0.5, 0.5, 0.5]), rescale="none", optional=True),
        pace=Pace(),
        rules=[ControlVariates(Classifier()), LogitAdjustment()],
        downlink=TopK(0.35, Quantised(4)),
        downlink_changes=True,
        uplink=TopK(0.25, Quantised(4)),
        error_feedback=True,
        merge=Mean(Polynomial(0.5)),
        averaging=Averaging(),
    )

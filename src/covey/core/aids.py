"""What a driver knows or can compute, and offers to a plan's parts at the start."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from covey.core.schema import Tensors


class Costs(NamedTuple):
    """A typical task's seconds with the dense model, which pruning trades against importance."""

    compute: float = 1.0
    transfer: float = 1.0
    fixed: float = 0.0


@dataclass(frozen=True)
class Aids:
    costs: Costs = field(default_factory=Costs)
    flow: Callable[[], Callable[[Tensors], Tensors]] | None = None  # builds a scorer of synaptic flow

"""Algorithms that train a pruned model."""

from typing import Literal

from covey.core.learner import Squaring
from covey.core.local import Local
from covey.core.plan import Plan
from covey.parts import Adaptive, Importance, InitialPruning, Iterative, Mask, Named, Rounds, Static
from covey.parts.layers import ALL
from covey.parts.pruning.adaptive import Timings
from covey.parts.pruning.baselines import Criterion
from covey.parts.pruning.view import Regrowth


def prunefl(
    local: Local,
    *,
    per_round: int,
    prune: tuple[str, ...] = (),
    prune_every: int = 50,
    removal: float = 0.3,
    removal_half_life: float = 10_000,
    max_density: float | None = None,
    target_density: float | None = None,
    target_round: int = 1000,
    regrowth: Regrowth = "stale",
    importance_rounds: int = 5,
    squaring: Squaring = "task",
    time_model: Timings = "fleet",
    initial_pruning: bool = True,
    initial_batches: int = 10,
    initial_every: int = 1,
    initial_passes: int = 40,
) -> Plan:
    """Keeps the weights with the most importance for each second of a round (Jiang et al., TNNLS 2022)."""
    pruner = Adaptive(
        prune_every, removal, removal_half_life, max_density, target_density, target_round, time_model
    )
    warm_up = InitialPruning(initial_batches, initial_every, initial_passes, removal)
    return Plan(
        Rounds(per_round),
        local,
        view=Mask(pruner, Named(prune) if prune else ALL, regrowth),
        rules=[Importance(prune_every, importance_rounds, squaring)],
        stages=[warm_up] if initial_pruning else [],
    )


def static_prune(
    local: Local,
    *,
    per_round: int,
    criterion: Criterion | Literal["iterative"] = "magnitude",
    density: float = 0.5,
    prune: tuple[str, ...] = (),
    prune_every: int = 5,
    prunings: int = 20,
) -> Plan:
    """FedAvg on a mask that is chosen once, or that shrinks on a fixed schedule."""
    pruner = (
        Iterative(density, prune_every, prunings) if criterion == "iterative" else Static(criterion, density)
    )
    return Plan(Rounds(per_round), local, view=Mask(pruner, Named(prune) if prune else ALL))

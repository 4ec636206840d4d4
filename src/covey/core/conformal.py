"""Split conformal prediction: sets of classes that hold the true one with a chosen probability."""

import math
from collections.abc import Callable

import numpy as np

from covey.core.examples import Array
from covey.core.shares import exact


def probabilities(logits: Array) -> Array:
    logits = np.asarray(logits, np.float64).reshape(len(logits), -1)
    if logits.shape[1] == 1:  # one output for two classes
        logits = np.hstack([np.zeros_like(logits), logits])
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(1, keepdims=True))


def adaptive_scores(chances: Array) -> Array:
    """For each class, the total probability of those ranked at or above it."""
    ranking = np.argsort(-chances, axis=1, kind="stable")
    scores = np.empty_like(chances)
    np.put_along_axis(scores, ranking, np.take_along_axis(chances, ranking, 1).cumsum(1), 1)
    return scores


SCORES: dict[str, Callable[[Array], Array]] = {
    "adaptive": adaptive_scores,
    "plain": lambda chances: 1 - chances,
}


def threshold(true_scores: Array, miss_rate: float) -> float:
    """The ⌈(n + 1)(1 − miss rate)⌉-th smallest score, or infinity if there are too few."""
    rank = math.ceil((len(true_scores) + 1) * (1 - exact(miss_rate)))
    return float(np.sort(true_scores)[rank - 1]) if rank <= len(true_scores) else math.inf


def prediction_sets(scores: Array, limit: float) -> Array:
    """Which classes are in each example's set. The likeliest always is, which only raises coverage."""
    sets = scores <= limit
    sets[np.arange(len(scores)), scores.argmin(1)] = True
    return np.asarray(sets)

"""How many examples of each class each client gets under label skew drawn from a Dirichlet distribution."""

import numpy as np

from covey.core.examples import Array

_RESOLUTION = 2**31
_WANTED_SIZE = 10
_MOST_DRAWS = 100
_MOST_SHARES_DRAWN = 500_000


def plain_counts(class_sizes: Array, clients: int, alpha: float, random: np.random.Generator) -> Array:
    """Divides each class by its own draw from Dir(alpha). The result is (classes, clients)."""
    return np.stack([_divide(size, clients, alpha, random) for size in class_sizes])


def capped_counts(class_sizes: Array, clients: int, alpha: float, random: np.random.Generator) -> Array:
    """As `plain_counts`, but a client that has reached the mean size gets no share of later classes.

    NIID-Bench redraws until every client has ten examples, which a small alpha never achieves. Here the
    draws are bounded, and the one that leaves the fewest clients short is kept.
    """
    wanted = min(_WANTED_SIZE, max(1, int(class_sizes.sum()) // (2 * clients)))
    # The constant stands for the fixed cost of a class, which dominates when clients are few.
    draws = min(_MOST_DRAWS, _MOST_SHARES_DRAWN // (len(class_sizes) * (clients + 500)))

    def short(counts: Array) -> int:
        return int((counts.sum(axis=0) < wanted).sum())

    best = _capped_draw(class_sizes, clients, alpha, random)
    for _ in range(draws - 1):
        if not short(best):
            break
        best = min(best, _capped_draw(class_sizes, clients, alpha, random), key=short)
    return best


def _capped_draw(class_sizes: Array, clients: int, alpha: float, random: np.random.Generator) -> Array:
    counts = np.zeros((len(class_sizes), clients), np.int64)
    held, total = np.zeros(clients, np.int64), class_sizes.sum()
    for row, size in zip(counts, class_sizes, strict=True):
        below_mean = np.flatnonzero(held * clients < total)
        row[below_mean] = _divide(size, len(below_mean), alpha, random)
        held += row
    return counts


def shares(count: int, alpha: float, random: np.random.Generator) -> Array:
    """One draw from Dir(alpha)."""
    weights = _weights(count, alpha, random)
    return np.asarray(weights / weights.sum())


def _weights(count: int, alpha: float, random: np.random.Generator) -> Array:
    # Past these bounds the draws are indistinguishable, and the arithmetic would overflow.
    alpha = min(max(alpha, 1e-12), 1e12)
    # Gamma(a) is Gamma(a + 1) * U^(1/a). In logarithms, a tiny alpha cannot make every share zero.
    logs = np.log(random.gamma(alpha + 1, size=count)) - random.exponential(size=count) / alpha
    return np.asarray(np.exp(logs - logs.max()))


def _divide(size: int, clients: int, alpha: float, random: np.random.Generator) -> Array:
    weights = _weights(clients, alpha, random)
    edges = np.cumsum((weights * (_RESOLUTION / weights.sum())).astype(np.int64))
    # A random offset rounds without bias; plain floors would hand each remainder to the last client.
    cuts: Array = (edges * size + random.integers(edges[-1])) // edges[-1]
    return np.diff(cuts, prepend=0)

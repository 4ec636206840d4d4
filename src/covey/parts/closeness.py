"""How near synthetic samples lie to the real examples that they were made from."""

import numpy as np

from covey.core.examples import Array

_ROWS_AT_ONCE = 512


def closeness(samples: Array, real: Array) -> tuple[Array, float]:
    """Each sample's distance to the nearest real example, over that example's distance to its own nearest.

    0 is an exact copy, and 1 is as far as real neighbours are. Also gives the operations spent.
    """
    distinct = {row.tobytes(): index for index, row in enumerate(real)}
    if len(distinct) < 2 or not len(samples):
        return np.zeros(len(samples)), 0.0
    # Centred, or a large mean would cancel the distances away.
    centre = real.mean(0, dtype=np.float64)
    points, queries = (
        (rows - centre).astype(np.float32).reshape(len(rows), -1)
        for rows in (real[[*distinct.values()]], samples)
    )
    nearest, distance = _nearest(queries, points)
    anchors, anchor_of = np.unique(nearest, return_inverse=True)
    _, spacing = _nearest(points[anchors], points, skip=anchors)
    ratios = distance / np.maximum(spacing[anchor_of], np.finfo(np.float32).tiny)
    return ratios, 2.0 * (len(queries) + len(anchors)) * points.size


def _nearest(queries: Array, points: Array, skip: Array | None = None) -> tuple[Array, Array]:
    halved_norms, found = np.square(points).sum(1) / 2, []
    for start in range(0, len(queries), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        apart = halved_norms - queries[rows] @ points.T
        if skip is not None:
            apart[np.arange(len(apart)), skip[rows]] = np.inf
        found.append(apart.argmin(1))
    nearest = np.concatenate(found)
    return nearest, np.sqrt(np.square(queries - points[nearest]).sum(1, dtype=np.float64))

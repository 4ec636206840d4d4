"""Sparse kernels for linear and convolution layers, which work on active weights only.

Both are one computation. Activations are flat, with a panel of examples innermost, so that one weight meets
one vector. Row r's weights are `values[rows[r]:rows[r + 1]]`. At output position p, weight k reads the input
at `origins[p] + offsets[k]`. A linear layer has one position.
"""

import numba

from covey.core.examples import Array
from covey.learners.torch.sparse.vectors import dot, load, scaled_sum, store, zeros

Lanes = tuple[int, ...]


@numba.njit(cache=True, nogil=True)
def forward(
    rows: Array, offsets: Array, values: Array, origins: Array, x: Array, y: Array, lanes: Lanes
) -> None:
    """`y` is laid out by position, row and example."""
    count = len(rows) - 1
    for position, origin in enumerate(origins):
        for row in range(count):
            total = zeros(lanes)
            for k in range(rows[row], rows[row + 1]):
                total = scaled_sum(values[k], load(x, origin + offsets[k], lanes), total)
            store(y, (position * count + row) * len(lanes), total)


@numba.njit(cache=True, nogil=True)
def backward(
    rows: Array,
    offsets: Array,
    values: Array,
    origins: Array,
    x: Array,
    dy: Array,
    dvalues: Array,
    dx: Array,
    lanes: Lanes,
) -> None:
    """Adds to `dvalues` and, unless it is empty, to `dx`."""
    count = len(rows) - 1
    for position, origin in enumerate(origins):
        for row in range(count):
            gradient = load(dy, (position * count + row) * len(lanes), lanes)
            for k in range(rows[row], rows[row + 1]):
                at = origin + offsets[k]
                dvalues[k] += dot(gradient, load(x, at, lanes))
                if len(dx):
                    store(dx, at, scaled_sum(values[k], gradient, load(dx, at, lanes)))

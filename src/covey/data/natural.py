"""Clients that the data itself names, by its folders, its writers or a column."""

import numpy as np

from covey.data.dataset import Dataset, NaturalClients, Shares
from covey.data.groups import Groups
from covey.data.naming import natural_key
from covey.errors import InputError, unknown


def by_column(dataset: Dataset, name: str) -> NaturalClients:
    if not dataset.columns:
        raise InputError(
            f"The partition column:{name} needs a column, and this data has none. Add an array or column "
            f"{name!r} with one value per example, or choose another --partition."
        )
    if name not in dataset.columns:
        raise unknown("column", name, dataset.columns)
    column = dataset.columns[name]
    missing = np.flatnonzero(column == "" if column.dtype.kind == "U" else column != column)
    if len(missing):
        raise InputError(
            f"The column {name!r} has no value in row {missing[0]}, so that example has no client. "
            "Fill it in or remove the row."
        )
    values, owners = np.unique(column, return_inverse=True)
    if column.dtype.kind == "U":
        order = np.array(sorted(range(len(values)), key=lambda index: natural_key(values[index])))
        names, owners = values[order], np.argsort(order)[owners]
    else:
        names = np.array([f"{name}_{value}".removesuffix(".0") for value in values])
    return NaturalClients(names, Groups.by_owner(np.arange(len(column)), owners, len(names)))


def merged(natural: NaturalClients, clients: int) -> NaturalClients:
    """Joins neighbours until `clients` remain, so that no example is lost."""
    bounds = np.arange(clients + 1) * len(natural.names) // clients
    ends = zip(natural.names[bounds[:-1]], natural.names[bounds[1:] - 1], strict=True)
    names = np.array([first if first == last else f"{first}..{last}" for first, last in ends])
    own = natural.held_out
    held_out = None if own is None else Shares(own.pool, own.groups.merged(bounds))
    return NaturalClients(names, natural.rows.merged(bounds), held_out)

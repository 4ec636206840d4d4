"""Examples with several inputs, such as tokens and their mask.

They are NumPy records with a field for each input, so they are shuffled, cut and stored like any array.
Fields named "0", "1" and so on stand for inputs without names.
"""

from collections.abc import Callable, Mapping

import numpy as np

from covey.core.examples import Array


def as_records(fields: Mapping[str, Array]) -> Array:
    dtype = np.dtype([(name, values.dtype, values.shape[1:]) for name, values in fields.items()])
    records = np.empty(len(next(iter(fields.values()))), dtype)
    for name, values in fields.items():
        records[name] = values
    return records


def fields_of(records: Array) -> dict[str, Array]:
    return {name: np.array(records[name], order="C") for name in records.dtype.names or ()}


def for_each_input(change: Callable[[Array], Array], x: Array) -> Array:
    if x.dtype.names is None:
        return change(x)
    return as_records({name: change(values) for name, values in fields_of(x).items()})

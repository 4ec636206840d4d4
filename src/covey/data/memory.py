"""Data sets from arrays that are already in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covey.core.examples import Array
from covey.data.assembly import assemble
from covey.data.dataset import Dataset
from covey.data.raw import Part, RawData, Splits
from covey.errors import InputError, describe

Pair = Sequence[Any]


def from_arrays(
    train: Pair | Sequence[Pair] | Mapping[Any, Pair], test: Pair | None = None, *, regression: bool = False
) -> Dataset:
    """A data set from an (x, y) pair, or from a list or dict with one pair per client."""
    tests = [] if test is None else [_part(test, "the test data")]
    if isinstance(train, Mapping):
        pairs = {str(name): pair for name, pair in train.items()}
        if len(pairs) < len(train):
            raise InputError("Two clients' names are the same as text. Give each client its own name.")
    elif isinstance(train, list | tuple) and (len(train) != 2 or all(map(_is_client_pair, train))):
        pairs = {f"client_{index}": pair for index, pair in enumerate(train)}
    else:
        common = Splits([_part(train, "the training data")], tests)
        return assemble(RawData("the arrays given", common), regression)
    clients = {name: Splits([_part(pair, f"the data of client {name!r}")]) for name, pair in pairs.items()}
    return assemble(RawData("the arrays given", Splits(test=tests), clients), regression)


def _is_client_pair(item: object) -> bool:
    """Tells one of two clients from the x or y of a single pair, which may be a nested list."""
    if isinstance(item, tuple):
        return len(item) == 2 and hasattr(item[0], "__len__") and not isinstance(item[0], str)
    return isinstance(item, list) and len(item) == 2 and all(getattr(half, "ndim", 0) for half in item)


def _part(pair: object, origin: str) -> Part:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise InputError(
            f"Expected an (x, y) pair for {origin}, but got {type(pair).__name__}. "
            "Pass (inputs, targets), or for training a list or dict with one such pair per client."
        )
    return Part(origin, _array(pair[0], f"x of {origin}"), _array(pair[1], f"y of {origin}"))


def _array(values: object, what: str) -> Array:
    try:
        array = np.asarray(values)
        if array.dtype != object:
            return array
        # Data frames hand over text, and columns of mixed types, as objects.
        if any(value is None or value != value for value in array.flat):
            raise ValueError("some values are missing")
        return np.array(array.tolist())
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot make an array from the {what} ({describe(error)}). Pass a complete NumPy array or a "
            "detached CPU tensor, with every example the same shape."
        ) from error

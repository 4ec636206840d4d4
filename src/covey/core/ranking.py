"""Each client's place in an order that keeps changing, without a pass over all of them for each question."""

from bisect import bisect_left, insort

import numpy as np

from covey.core.examples import Array

_LEAST_CHANGES = 2048
_CLIENTS_PER_CHANGE = 32


class Ranking:
    """Clients by a value, and then by number: a sorted array, and sorted lists of the changes since."""

    def __init__(self, clients: Array, values: Array) -> None:
        # Complex numbers sort by their real part, and then by their imaginary one.
        self._sorted = np.sort(values.astype(np.float64) + 1j * clients)
        self._added: list[tuple[float, int]] = []
        self._removed: list[tuple[float, int]] = []

    def __len__(self) -> int:
        return len(self._sorted) + len(self._added) - len(self._removed)

    @property
    def worn(self) -> bool:
        """Whether so much has changed that it is cheaper to sort again."""
        return len(self._added) > max(_LEAST_CHANGES, len(self._sorted) // _CLIENTS_PER_CHANGE)

    def add(self, client: int, value: float) -> None:
        insort(self._added, (value, client))

    def remove(self, client: int, value: float) -> None:
        insort(self._removed, (value, client))

    def ahead(self, client: int, value: float) -> int:
        changes = bisect_left(self._added, (value, client)) - bisect_left(self._removed, (value, client))
        return int(self._sorted.searchsorted(complex(value, client))) + changes

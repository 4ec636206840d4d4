"""The registered clients, as arrays, so that a million of them cost little."""

from collections.abc import Callable
from typing import Any

import numpy as np

from covey.core.examples import Array
from covey.core.messages import NO_TASK
from covey.errors import require

_COLUMNS = ("turns", "last_accepted", "trained")


class Roster:
    def __init__(self, examples: Array) -> None:
        self.examples = np.asarray(examples)
        self.active = np.flatnonzero(self.examples)  # a client with no examples is never picked
        require(self.active.size, "No client has any training examples.")
        self.turns = np.zeros(len(self.examples), np.int64)
        self.last_accepted = np.full(len(self.examples), NO_TASK, np.int64)
        self.trained = np.zeros(len(self.examples), bool)
        self._issued = 0

    def next_task(self) -> int:
        self._issued += 1
        return self._issued - 1

    def draw(self, count: int, free: Callable[[int], bool], rng: np.random.Generator) -> list[int]:
        """Up to `count` free clients, uniformly without replacement, largest first.

        The shuffle is lazy, so a draw costs the cohort and not the population. Starting the largest
        first keeps workers evenly loaded.
        """
        drawn: list[int] = []
        moved: dict[int, int] = {}
        for position in range(len(self.active)):
            if len(drawn) == count:
                break
            chosen = int(rng.integers(position, len(self.active)))
            client = int(self.active[moved.get(chosen, chosen)])
            moved[chosen] = moved.get(position, position)
            if free(client):
                drawn.append(client)
        return sorted(drawn, key=lambda client: (-self.examples[client], client))

    def snapshot(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _COLUMNS} | {"issued": self._issued}

    def restore(self, saved: dict[str, Any]) -> None:
        self._issued = saved["issued"]
        for name in _COLUMNS:
            setattr(self, name, np.array(saved[name]))

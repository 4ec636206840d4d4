"""The virtual clock's queue of what happens next, with a fixed order for simultaneous things."""

import heapq
import math
from enum import IntEnum
from typing import NamedTuple

AT_ONCE = -math.inf


class Kind(IntEnum):
    """In the order in which they are handled at one moment."""

    BLOCK = 0  # a reply or a summed block arrives, or at least cannot arrive earlier
    DROPOUT = 1
    WAKE = 2


class Entry(NamedTuple):
    time: float
    kind: int
    task: int = 0  # for a summed block, its first


class Agenda:
    def __init__(self, entries: list[Entry]) -> None:
        self._heap = sorted(entries)
        self._present = set(entries)

    def add(self, entry: Entry) -> None:
        if entry not in self._present:
            self._present.add(entry)
            heapq.heappush(self._heap, entry)

    def first(self) -> Entry:
        return self._heap[0]

    def pop(self) -> Entry:
        entry = heapq.heappop(self._heap)
        self._present.remove(entry)
        return entry

    def entries(self) -> list[Entry]:
        return sorted(self._heap)

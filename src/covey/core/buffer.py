"""The accepted replies since the last step."""

import heapq
from typing import Any

from covey.core.events import Ticket
from covey.core.intake import Intake
from covey.core.messages import Reply
from covey.core.roster import Timing
from covey.core.slots.view import Selection
from covey.core.tally import Tally, Update


class Buffer:
    """A tally, and the replies that wait for their turn to join it.

    Floating-point sums depend on their order. In a synchronous round, a reply is therefore held, still
    encoded, until every earlier task is settled.
    """

    def __init__(self, intake: Intake) -> None:
        self.intake = intake
        self.tasks: list[int] = []
        self.clients: list[int] = []
        self.selections: list[Selection] = []
        self.timings: list[Timing] = []
        self.tally = Tally()
        self.held: dict[int, Tally | tuple[Ticket, Reply]] = {}
        self._waiting: list[int] = []  # the keys of `held`, as a heap

    def hold(self, task: int, held: Tally | tuple[Ticket, Reply]) -> None:
        self.held[task] = held
        heapq.heappush(self._waiting, task)

    def release(self, before: float) -> None:
        """Folds what is held for tasks numbered below `before`."""
        while self._waiting and self._waiting[0] < before:
            self._fold(self.held.pop(heapq.heappop(self._waiting)))

    def _fold(self, held: Tally | tuple[Ticket, Reply]) -> None:
        if isinstance(held, Tally):
            self.tally.absorb(held)
        else:
            update = self.intake.admit(*held, staleness=0)
            assert isinstance(update, Update), "it was checked on arrival"
            self.intake.fold(self.tally, update)

    def snapshot(self) -> dict[str, Any]:
        held = [
            {"task": task, "tally": held.snapshot()}
            if isinstance(held, Tally)
            else {"task": task, "ticket": vars(held[0]), "reply": vars(held[1])}
            for task, held in self.held.items()
        ]
        return {
            "tasks": self.tasks,
            "clients": self.clients,
            "selections": self.selections,
            "timings": self.timings,
            "tally": self.tally.snapshot(),
            "held": held,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.tasks, self.tally = list(saved["tasks"]), Tally.restore(saved["tally"])
        self.clients, self.selections = list(saved["clients"]), list(saved["selections"])
        self.timings = [Timing(*timing) for timing in saved["timings"]]
        self.held = {
            held["task"]: Tally.restore(held["tally"])
            if "tally" in held
            else (Ticket(**held["ticket"]), Reply(**held["reply"]))
            for held in saved["held"]
        }
        self._waiting = sorted(self.held)

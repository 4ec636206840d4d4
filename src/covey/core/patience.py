"""Notices that a run has stopped making progress, and says why."""

from dataclasses import dataclass, field

from covey.core.events import Dropped, Status, Ticket

_FAULTY_CLIENTS = 10  # or two cohorts, if that is more
_FAULTS = 3
_MISSES = 500  # or ten cohorts, if that is more


@dataclass
class Patience:
    """What has gone wrong since the last accepted reply."""

    misses: int = 0
    # Clients are counted and not replies, or one fast broken client would stop an asynchronous run.
    faulty: list[int] = field(default_factory=list)

    def note(self, ticket: Ticket, drop: Dropped, population: int, per_round: int) -> str | None:
        """The reason to give up, if this is one setback too many."""
        self.misses += 1
        if drop.status in (Status.REJECTED, Status.FAILED) and ticket.client not in self.faulty:
            self.faulty.append(ticket.client)
        all_faulty = len(self.faulty) >= min(population, max(_FAULTY_CLIENTS, 2 * per_round))
        if not (all_faulty and self.misses >= _FAULTS) and self.misses < max(_MISSES, 10 * per_round):
            return None
        none = f"None of the last {self.misses} tasks gave a usable reply"
        if drop.diverged:
            return f"Training diverged. {none}: {drop.reason}. {lower_the_rate(ticket.lr)}"
        return {
            Status.LATE: f"{none}: {drop.reason}. Raise the deadline, or give clients less work.",
            Status.LOST: f"{none}: the clients dropped out. Lower the chance of failure.",
        }.get(drop.status, f"{none}. The last one {drop.status}: {drop.reason}")


def lower_the_rate(lr: float) -> str:
    return f"The learning rate {lr:g} is probably too high: try --lr {lr / 10:g}."

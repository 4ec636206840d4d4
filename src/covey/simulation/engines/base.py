"""What the simulator asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from covey.simulation.workshop import Job, Setup


@dataclass(eq=False)
class Order:
    """A job that was asked for. `make` is None once the job is done or cancelled."""

    make: Callable[[], Job] | None
    priority: tuple[float, ...]
    result: Any = None
    crashes: int = 0


class Engine(ABC):
    pinned = False  # whether each client's data is at one worker only, so that a job may name one client

    def __init__(self) -> None:
        self.notices: list[str] = []  # for the driver to take and log

    @abstractmethod
    def start(self, setup: Setup) -> None: ...

    def submit(self, make: Callable[[], Job], priority: tuple[float, ...]) -> Order:
        """`make` is called when the job is about to run. Lower priorities run first."""
        return Order(make, priority)

    @abstractmethod
    def result(self, order: Order) -> Any:
        """Blocks until the job is done."""

    def cancel(self, order: Order) -> None:
        order.make = None

    @abstractmethod
    def close(self) -> None: ...

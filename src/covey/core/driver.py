"""What a run's loop asks of the thing that moves messages and supplies the time."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from covey.core.books import Books, Record
from covey.core.learner import Score
from covey.core.schema import Tensors
from covey.core.server import Server

Idle = Callable[[], AbstractContextManager[None]]


class Driver(ABC):
    clock: ClassVar[str]  # "simulated" or "wall"
    server: Server
    books: Books
    now: float

    @abstractmethod
    def wait(self, idle: Idle = nullcontext) -> float:
        """Blocks until the next event is known, and gives its time.

        `idle` is open while it blocks, the only moments at which an interrupt leaves all whole.
        """

    @abstractmethod
    def step(self) -> list[Record]:
        """Handles the next event, and gives the log's new records."""

    @abstractmethod
    def snapshot(self) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, saved: dict[str, Any]) -> None: ...

    @property
    def can_checkpoint(self) -> bool:
        """If not, the driver keeps what has happened safe in a way of its own."""
        return True

    @property
    def wants_checkpoint(self) -> bool:
        return False

    def checkpointed(self) -> None:  # noqa: B027
        """The last snapshot is safe."""

    def held_out(self) -> dict[str, Score]:
        """What each client has reported on its held-out data, if the server cannot evaluate there itself."""
        return {}

    def hand_out(self, weights: Tensors, measured: bool, idle: Idle) -> list[Record]:
        """Gives the clients the final model. `measured` is whether the server had inputs to try it on."""
        return []

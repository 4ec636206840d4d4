"""Lets Ctrl-C through only where a run's state is whole, so that it can be checkpointed on the way out."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


class Interrupts:
    def __init__(self) -> None:
        self._open = self._pending = False

    def caught(self) -> AbstractContextManager[None]:
        return handled_by(self._handle)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self._open = True
        try:
            self.check()
            yield
        finally:
            self._open = False

    @contextmanager
    def immediate(self, note: str) -> Iterator[None]:
        """For a wait that holds nothing to save."""
        try:
            with self.caught(), self.allowed():
                yield
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(note)
            raise

    def check(self) -> None:
        if self._pending:
            raise KeyboardInterrupt

    def _handle(self, number: int, frame: object) -> None:
        self._pending = True
        if self._open:
            self._open = False
            raise KeyboardInterrupt


@contextmanager
def handled_by(handler: Callable[[int, object], None] | signal.Handlers) -> Iterator[None]:
    """For Ctrl-C and for a polite kill, as from a batch system. Only the main thread can set a handler."""
    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

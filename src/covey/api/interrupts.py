"""Lets Ctrl-C through only where a run's state is whole, so that it can be checkpointed on the way out."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    def __init__(self) -> None:
        self._open = self._pending = False

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Also turns a polite kill, as from a batch system, into an interrupt."""
        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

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

"""Runs each job in the calling process when its result is asked for, where a debugger can reach it."""

from typing import Any

from covey.simulation.engines.base import Engine, Order
from covey.simulation.workshop import Setup, Workshop


class InlineEngine(Engine):
    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device
        self._workshop: Workshop | None = None

    def start(self, setup: Setup) -> None:
        self._workshop = Workshop(setup, self._device)

    def result(self, order: Order) -> Any:
        assert self._workshop is not None
        if order.make is not None:
            order.result = self._workshop.run(order.make())
            order.make = None
        return order.result

    def close(self) -> None:
        self._workshop = None

"""Views decide which model a client gets, and how its change maps back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from covey.core.examples import Array
from covey.core.regions import Patch
from covey.core.schema import Schema, Shape, Tensors

Selection = Tensors  # plain data, which is kept on the ticket and travels with the task


@dataclass(frozen=True)
class Occasion:
    """What a view may base a selection on."""

    client: int
    round: int
    rng: np.random.Generator
    model: Tensors


@dataclass(frozen=True)
class Projection:
    """Maps tensors between the full model and one client's. This one is the identity."""

    schema: Schema

    def shape(self, name: str) -> Shape:
        return self.schema[name].shape

    def project(self, name: str, full: Array) -> Array:
        return full

    def lift(self, name: str, values: Array) -> Patch:
        return Patch(values)

    def project_all(self, tensors: Tensors) -> Tensors:
        return {name: self.project(name, full) for name, full in tensors.items()}

    def lift_all(self, tensors: Tensors) -> dict[str, Patch]:
        return {name: self.lift(name, values) for name, values in tensors.items()}


@dataclass(frozen=True)
class View(ABC):
    """The server keeps the state; both ends build the same projection from a selection."""

    def start(self, schema: Schema, model: Tensors) -> Tensors:
        return {}

    @abstractmethod
    def select(self, schema: Schema, state: Tensors, occasion: Occasion) -> Selection: ...

    @abstractmethod
    def projection(self, schema: Schema, selection: Selection) -> Projection: ...

    def adapt(self, state: Tensors, before: Tensors, after: Tensors) -> Tensors:
        """The state after a step from model `before` to model `after`."""
        return state


@dataclass(frozen=True)
class Full(View):
    """Every client gets the whole model."""

    def select(self, schema: Schema, state: Tensors, occasion: Occasion) -> Selection:
        return {}

    def projection(self, schema: Schema, selection: Selection) -> Projection:
        return Projection(schema)

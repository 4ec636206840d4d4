"""The projection on to a model's sketches, and training through them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from covey.core.batches import Batch
from covey.core.examples import Array
from covey.core.hashing import Hashing, by_row
from covey.core.learner import Adapter, Learner, Lesson, Score
from covey.core.local import Local
from covey.core.regions import Patch
from covey.core.schema import Shape, Tensors
from covey.core.slots.view import Projection


@dataclass(frozen=True)
class Sketched(Projection):
    """Down, S = HW. Up, a change to S becomes HᵀD⁺ΔS, whose sketch is ΔS again."""

    hashings: dict[str, Hashing] = field(default_factory=dict)

    def shape(self, name: str) -> Shape:
        full = self.schema[name].shape
        return (self.hashings[name].size, *full[1:]) if name in self.hashings else full

    def project(self, name: str, full: Array) -> Array:
        return self.hashings[name].sketch(full) if name in self.hashings else full

    def lift(self, name: str, values: Array) -> Patch:
        if hashing := self.hashings.get(name):
            return Patch(hashing.expand(values / by_row(hashing.loads, values)))
        return Patch(values)

    # A client with a memory always has the same sketch, and so never needs the full size.
    def recall(self, name: str, kept: Array) -> Array:
        return kept

    def keep(self, name: str, values: Array) -> Patch:
        return Patch(values)

    def in_full(self, name: str, kept: Array) -> Array:
        return self.lift(name, kept).values

    def dense(self, tensors: Tensors) -> Tensors:
        return tensors | {name: hashing.estimate(tensors[name]) for name, hashing in self.hashings.items()}

    @property
    def multiply_adds(self) -> float:
        """A layer that must be expanded for each pass saves nothing."""
        specs = [(self.schema[name], hashing) for name, hashing in self.hashings.items()]
        saved = sum(s.multiply_adds * (1 - h.size / s.shape[0]) for s, h in specs if s.plain_layer)
        return self.schema.forward_multiply_adds - saved


class SketchTrainer(Adapter):
    def __init__(self, learner: Learner, sketched: Sketched) -> None:
        super().__init__(learner)
        self._sketched = sketched

    def adapted(self, lesson: Lesson) -> Lesson:
        return replace(lesson, adjustments=replace(lesson.adjustments, sketches=self._sketched.hashings))

    def gradient(self, lesson: Lesson) -> Tensors:
        hashings = self._sketched.hashings
        return {
            name: np.asarray(values * by_row(hashings[name].loads, values)) if name in hashings else values
            for name, values in self.learner.gradient(self.adapted(lesson)).items()
        }

    def evaluate(self, weights: Tensors, batches: Iterable[Batch], local: Local) -> Score:
        return self.learner.evaluate(self._sketched.dense(weights), batches, local)

"""Lets a learner train a pruned model: the layers that stay on dense kernels are expanded and masked."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from covey.core.batches import Batch
from covey.core.learner import Learner, Lesson, Score, Trained, Trainer
from covey.core.local import Local
from covey.core.masks import Masked
from covey.core.schema import Tensors
from covey.core.slots.view import Projection


def trainer_for(learner: Learner, projection: Projection) -> Trainer:
    return (
        _Expanding(learner, projection) if isinstance(projection, Masked) and projection.active else learner
    )


class _Expanding:
    def __init__(self, learner: Learner, masked: Masked) -> None:
        self._learner, self._masked, self._sparse = learner, masked, masked.sparse
        self._dense = Masked(masked.schema, {n: a for n, a in masked.active.items() if n not in self._sparse})

    def train(self, lesson: Lesson) -> Trained:
        asked = lesson.adjustments
        masks = {
            name: self._dense.dense(name, np.ones(len(a), bool)) for name, a in self._dense.active.items()
        }
        adjustments = replace(
            asked,
            anchor=self._expanded(asked.anchor) if asked.pull else {},
            shift=self._expanded(asked.shift),
            step_shift=self._expanded(asked.step_shift),
            masks=masks,
            sparse=self._sparse,
        )
        state = {slot: self._expanded(tensors) for slot, tensors in lesson.optimizer_state.items()}
        trained = self._learner.train(
            replace(
                lesson, weights=self._expanded(lesson.weights), adjustments=adjustments, optimizer_state=state
            )
        )
        return replace(
            trained,
            weights=self._compacted(trained.weights),
            optimizer_state={
                slot: self._compacted(tensors) for slot, tensors in trained.optimizer_state.items()
            },
            gradient_sums=self._compacted(trained.gradient_sums),
        )

    def gradient(self, lesson: Lesson) -> Tensors:
        return self._masked.project_all(
            self._learner.gradient(replace(lesson, weights=self._all_dense(lesson.weights)))
        )

    def evaluate(self, weights: Tensors, batches: Iterable[Batch], local: Local) -> Score:
        return self._learner.evaluate(self._all_dense(weights), batches, local)

    def _all_dense(self, tensors: Tensors) -> Tensors:
        return {name: self._masked.dense(name, values) for name, values in tensors.items()}

    # An optimiser's step count has no axes, and passes through both.
    def _expanded(self, tensors: Tensors) -> Tensors:
        return {name: self._dense.dense(name, v) if v.ndim else v for name, v in tensors.items()}

    def _compacted(self, tensors: Tensors) -> Tensors:
        return {name: self._dense.project(name, v) if v.ndim else v for name, v in tensors.items()}

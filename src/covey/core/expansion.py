"""Lets a learner train a pruned model: the layers that stay on dense kernels are expanded and masked."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from covey.core.batches import Batch
from covey.core.learner import Learner, Lesson, Score, Trained, Trainer
from covey.core.local import Local
from covey.core.masks import Masked
from covey.core.schema import Tensors
from covey.core.sketches import Sketched, SketchTrainer
from covey.core.slots.view import Projection


def trainer_for(learner: Learner, projection: Projection) -> Trainer:
    if isinstance(projection, Sketched):
        return SketchTrainer(learner, projection)
    return (
        _Expanding(learner, projection) if isinstance(projection, Masked) and projection.active else learner
    )


class _Expanding:
    def __init__(self, learner: Learner, masked: Masked) -> None:
        self._learner, self._masked, self._sparse = learner, masked, masked.sparse
        self._dense = Masked(masked.schema, {n: a for n, a in masked.active.items() if n not in self._sparse})

    def train(self, lesson: Lesson) -> Trained:
        dense, lesson = self._dense, lesson.mapped(self._dense.dense)
        masks = {name: dense.dense(name, np.ones(len(active), bool)) for name, active in dense.active.items()}
        adjustments = replace(lesson.adjustments, masks=masks, sparse=self._sparse)
        return self._learner.train(replace(lesson, adjustments=adjustments)).mapped(dense.project)

    def gradient(self, lesson: Lesson) -> Tensors:
        return self._masked.project_all(
            self._learner.gradient(replace(lesson, weights=self._all_dense(lesson.weights)))
        )

    def evaluate(self, weights: Tensors, batches: Iterable[Batch], local: Local) -> Score:
        return self._learner.evaluate(self._all_dense(weights), batches, local)

    def _all_dense(self, tensors: Tensors) -> Tensors:
        return {name: self._masked.dense(name, values) for name, values in tensors.items()}

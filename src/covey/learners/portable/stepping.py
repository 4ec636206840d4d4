"""One task's optimiser with the rules' adjustments, in arithmetic that any library's arrays have.

It follows `Local` and `Adjustments` step for step, as PyTorch's does in place.
"""

from typing import Any

import numpy as np

from covey.core.learner import ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON, STEP_COUNT, Lesson, OptimizerState
from covey.core.schema import Tensors
from covey.learners.portable.library import Arrays, Library


class Stepper:
    def __init__(self, library: Library, lesson: Lesson) -> None:
        def put(tensors: Tensors) -> Arrays:
            return {name: library.put(values) for name, values in tensors.items()}

        asked, kept = lesson.adjustments, dict(lesson.optimizer_state)
        self._library, self._asked, self._local, self._lr = library, asked, lesson.local, lesson.lr
        self._counts = {name: int(count) for name, count in kept.pop(STEP_COUNT, {}).items()}
        self._moments = {slot: put(tensors) for slot, tensors in kept.items()}
        self._masks, self._shift, self._step_shift = put(asked.masks), put(asked.shift), put(asked.step_shift)
        self._anchor = put(asked.anchor if asked.pull else {})
        self._sums: Arrays = {}
        self._importance: Arrays = {}

    def step(self, weights: Arrays, gradients: Arrays) -> Arrays:
        local, asked = self._local, self._asked
        for name, gradient in gradients.items() if asked.importance else ():
            _add(self._importance, name, gradient * gradient if asked.importance == "step" else gradient)
        if local.clip is not None:
            gradients = gradients | {name: gradients[name] * mask for name, mask in self._masks.items()}
            norm = float(self._library.get(sum((g * g).sum() for g in gradients.values()))) ** 0.5
            gradients = {name: g * min(local.clip / (norm + 1e-6), 1) for name, g in gradients.items()}
        return {name: self._moved(name, weight, gradients[name]) for name, weight in weights.items()}

    def state(self) -> OptimizerState:
        state = {slot: self._get(tensors) for slot, tensors in self._moments.items()}
        return state | (
            {STEP_COUNT: {n: np.array(c) for n, c in self._counts.items()}} if self._counts else {}
        )

    def gradient_sums(self) -> Tensors:
        return self._get(self._sums)

    def importance(self) -> Tensors:
        totals = self._get(self._importance)
        return totals if self._asked.importance == "step" else {n: np.square(v) for n, v in totals.items()}

    def _moved(self, name: str, weight: Any, gradient: Any) -> Any:
        local = self._local
        if name in self._asked.sum_gradients:
            _add(self._sums, name, gradient)
        if name in self._shift:
            gradient = gradient + self._shift[name]
        if name in self._anchor:
            gradient = gradient + self._asked.pull * (weight - self._anchor[name])
        if local.weight_decay:
            gradient = gradient + local.weight_decay * weight
        direction = self._adam(name, gradient) if local.optimizer == "adam" else self._sgd(name, gradient)
        if name in self._step_shift:
            direction = direction + self._step_shift[name]
        weight = weight - self._lr * direction
        return weight * self._masks[name] if name in self._masks else weight

    def _decayed(self, slot: str, name: str, decay: float, more: Any) -> Any:
        moments = self._moments.setdefault(slot, {})
        moments[name] = decay * moments[name] + more if name in moments else more
        return moments[name]

    def _sgd(self, name: str, gradient: Any) -> Any:
        if not (momentum := self._asked.momentum.get(name, self._local.momentum)):
            return gradient
        velocity = self._decayed("momentum", name, momentum, gradient)
        return gradient + momentum * velocity if self._local.nesterov else velocity

    def _adam(self, name: str, gradient: Any) -> Any:
        beta1 = self._asked.momentum.get(name, self._local.momentum or ADAM_BETA1)
        count = self._counts[name] = self._counts.get(name, 0) + 1
        first = self._decayed("first", name, beta1, (1 - beta1) * gradient)
        second = self._decayed("second", name, ADAM_BETA2, (1 - ADAM_BETA2) * gradient * gradient)
        return first / ((second / (1 - ADAM_BETA2**count)) ** 0.5 + ADAM_EPSILON) / (1 - beta1**count)

    def _get(self, arrays: Arrays) -> Tensors:
        return {name: self._library.get(values) for name, values in arrays.items()}


def _add(totals: Arrays, name: str, values: Any) -> None:
    totals[name] = totals[name] + values if name in totals else values

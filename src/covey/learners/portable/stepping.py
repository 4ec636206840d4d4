"""One task's optimiser with the rules' adjustments, in arithmetic that any library's arrays have."""

from typing import Any

import numpy as np

from covey.core.examples import Array
from covey.core.learner import ADAM_BETA2, ADAM_EPSILON, Lesson
from covey.core.schema import Tensors
from covey.learners.portable.library import Arrays, Library
from covey.learners.stepping import CLIP_EPSILON, FIRST_MOMENT, SECOND_MOMENT, VELOCITY, BaseStepper


class Stepper(BaseStepper[Any]):
    def __init__(self, library: Library, lesson: Lesson) -> None:
        self._library, self._asked = library, lesson.adjustments
        super().__init__(lesson)
        self._sums: Arrays = {}
        self._importance: Arrays = {}

    def step(self, weights: Arrays, gradients: Arrays) -> Arrays:
        clip, squaring = self._local.clip, self._asked.importance
        for name, gradient in gradients.items() if squaring else ():
            _add(self._importance, name, gradient * gradient if squaring == "step" else gradient)
        if clip is not None:
            gradients = gradients | {name: gradients[name] * mask for name, mask in self._masks.items()}
            norm = float(self._get(sum((g * g).sum() for g in gradients.values()))) ** 0.5
            gradients = {name: g * min(clip / (norm + CLIP_EPSILON), 1) for name, g in gradients.items()}
        return {name: self._moved(name, weight, gradients[name]) for name, weight in weights.items()}

    def gradient_sums(self) -> Tensors:
        return self._get_all(self._sums)

    def importance(self) -> Tensors:
        totals = self._get_all(self._importance)
        return totals if self._asked.importance == "step" else {n: np.square(v) for n, v in totals.items()}

    def _moved(self, name: str, weight: Any, gradient: Any) -> Any:
        if name in self._asked.sum_gradients:
            _add(self._sums, name, gradient)
        direction = self._direction(name, weight, gradient)
        if name in self._step_shift:
            direction = direction + self._step_shift[name]
        weight = weight - self.lr * direction
        return weight * self._masks[name] if name in self._masks else weight

    def _decayed(self, slot: str, name: str, decay: float, more: Any) -> Any:
        moments = self._moments.setdefault(slot, {})
        moments[name] = decay * moments[name] + more if name in moments else more
        return moments[name]

    def _put(self, name: str, values: Array) -> Any:
        return self._library.put(values)

    def _get(self, values: Any) -> Array:
        return self._library.get(values)

    def _plus(self, gradient: Any, more: Any, factor: float) -> Any:
        return gradient + (more if factor == 1 else factor * more)

    def _velocity(self, name: str, gradient: Any, momentum: float) -> Any:
        return self._decayed(VELOCITY, name, momentum, gradient)

    def _adam(self, name: str, gradient: Any, beta1: float, count: int) -> Any:
        first = self._decayed(FIRST_MOMENT, name, beta1, (1 - beta1) * gradient)
        second = self._decayed(SECOND_MOMENT, name, ADAM_BETA2, (1 - ADAM_BETA2) * gradient * gradient)
        return first / ((second / (1 - ADAM_BETA2**count)) ** 0.5 + ADAM_EPSILON) / (1 - beta1**count)


def _add(totals: Arrays, name: str, values: Any) -> None:
    totals[name] = totals[name] + values if name in totals else values

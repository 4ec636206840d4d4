"""One task's optimiser, with the rules' adjustments.

It agrees with torch.optim, which is not used because importing it costs seconds in every worker and its
bookkeeping costs more than a small model's step.
"""

import numpy as np
import torch

from covey.core.examples import Array
from covey.core.learner import ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON, STEP_COUNT, Lesson, OptimizerState
from covey.learners.torch.tensors import like, to_array, to_tensor, working_dtype, zeros_like


def is_plain(lesson: Lesson, name: str) -> bool:
    """Whether this parameter's step is its gradient times the rate, plus at most a fixed shift."""
    local, asked = lesson.local, lesson.adjustments
    transformed = local.optimizer != "sgd" or local.clip or asked.momentum.get(name, local.momentum)
    watched = (asked.pull and name in asked.anchor) or name in asked.sum_gradients or name in asked.sketches
    return not (transformed or local.weight_decay or watched)


class Stepper:
    def __init__(self, parameters: dict[str, torch.Tensor], lesson: Lesson, stacked: bool = False) -> None:
        """If `stacked`, each parameter has a first axis of clients."""
        self._stacked, self._plain = stacked, {name for name in parameters if is_plain(lesson, name)}
        adjustments, kept = lesson.adjustments, dict(lesson.optimizer_state)
        self._parameters, self._local, self.lr = parameters, lesson.local, lesson.lr
        self._pull, self._momentum = adjustments.pull, adjustments.momentum
        self._masks = {name: like(parameters[name], mask) for name, mask in adjustments.masks.items()}
        self._counts = {name: int(count) for name, count in kept.pop(STEP_COUNT, {}).items()}
        self._moments = {
            slot: {name: like(parameters[name], values) for name, values in tensors.items()}
            for slot, tensors in kept.items()
        }
        self._shift = {name: like(parameters[name], values) for name, values in adjustments.shift.items()}
        self._step_shift = {
            name: like(parameters[name], values) for name, values in adjustments.step_shift.items()
        }
        self.gradient_sums = {name: zeros_like(parameters[name]) for name in adjustments.sum_gradients}
        anchors = adjustments.anchor if self._pull else {}
        self._anchor = {name: like(parameters[name], values) for name, values in anchors.items()}
        sketches = adjustments.sketches.items()
        self._loads = {name: _by_row(hashing.loads, parameters[name]) for name, hashing in sketches}
        self._spans = {name: _by_row(hashing.spans, parameters[name]) for name, hashing in sketches}

    @torch.no_grad()
    def step(self) -> None:
        """Applies the parameters' gradients and clears them."""
        local, gradients = self._local, self._take_gradients()
        for name in self._masks.keys() & gradients.keys() if local.clip else ():
            gradients[name] *= self._masks[name]
        if local.clip is not None and gradients:
            self._clip(list(gradients.values()), local.clip)
        for name, gradient in gradients.items():
            parameter = self._parameters[name]
            if name in self._loads:
                gradient *= self._loads[name]
            if name in self.gradient_sums:
                self.gradient_sums[name] += gradient
            if name in self._shift:
                gradient += self._shift[name]
            if name in self._anchor:
                gradient.add_(parameter - self._anchor[name], alpha=self._pull)
            if local.weight_decay:
                gradient.add_(parameter, alpha=local.weight_decay)
            direction = self._adam(name, gradient) if local.optimizer == "adam" else self._sgd(name, gradient)
            parameter.sub_(direction, alpha=self.lr)
        for name in (self._shift.keys() & self._plain) - gradients.keys():
            self._parameters[name].sub_(self._shift[name], alpha=self.lr)
        for name, shift in self._step_shift.items():
            self._parameters[name].sub_(shift, alpha=self.lr)
        for name, mask in self._masks.items():
            self._parameters[name].mul_(mask)

    def keep_first(self, clients: int) -> None:
        """Drops the rest of a stack."""
        held = (self._masks, self._shift, self._step_shift, self._anchor, self.gradient_sums)
        for tensors in (*held, *self._moments.values()):
            tensors |= {name: tensor[:clients] for name, tensor in tensors.items()}

    def state(self) -> OptimizerState:
        state = {
            slot: {name: to_array(values) for name, values in tensors.items()}
            for slot, tensors in self._moments.items()
        }
        if self._counts:
            state[STEP_COUNT] = {name: np.array(count) for name, count in self._counts.items()}
        return state

    def _clip(self, gradients: list[torch.Tensor], most: float) -> None:
        rows = [g if self._stacked else g.unsqueeze(0) for g in gradients]
        norms = [torch.linalg.vector_norm(g.unsqueeze(-1), dim=tuple(range(1, g.ndim + 1))) for g in rows]
        factors = (most / (torch.linalg.vector_norm(torch.stack(norms), dim=0) + 1e-6)).clamp(max=1)
        for gradient in rows:
            gradient *= factors.reshape(-1, *[1] * (gradient.ndim - 1))

    def _take_gradients(self) -> dict[str, torch.Tensor]:
        gradients = {}
        for name, parameter in self._parameters.items():
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                # As in torch.optim, a parameter with no gradient rests, unless a rule moves it.
                if name in self._plain or (name not in self._shift and name not in self._anchor):
                    continue
                gradient = torch.zeros_like(parameter)
            elif gradient.is_sparse:
                gradient = gradient.to_dense()
            gradients[name] = gradient if gradient.itemsize >= 4 else gradient.to(working_dtype(gradient))
        return gradients

    def _moment(self, slot: str, name: str, gradient: torch.Tensor) -> torch.Tensor:
        tensors = self._moments.setdefault(slot, {})
        if name not in tensors:
            tensors[name] = torch.zeros_like(gradient)
        return tensors[name]

    def _sgd(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        momentum = self._momentum.get(name, self._local.momentum)
        if not momentum:
            return gradient
        velocity = self._moment("momentum", name, gradient)
        torch.add(gradient, velocity, alpha=momentum, out=velocity)
        return gradient.add_(velocity, alpha=momentum) if self._local.nesterov else velocity

    def _adam(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        if name in self._spans:  # to the size that each of a bucket's weights would see, and back below
            gradient /= self._spans[name]
        beta1 = self._momentum.get(name, self._local.momentum or ADAM_BETA1)
        count = self._counts[name] = self._counts.get(name, 0) + 1
        first = self._moment("first", name, gradient).lerp_(gradient, 1 - beta1)
        second = self._moment("second", name, gradient).mul_(ADAM_BETA2)
        second.addcmul_(gradient, gradient, value=1 - ADAM_BETA2)
        scale = torch.sqrt(second, out=gradient).div_((1 - ADAM_BETA2**count) ** 0.5).add_(ADAM_EPSILON)
        step = torch.div(first, scale, out=gradient).div_(1 - beta1**count)
        return step.mul_(self._spans[name]) if name in self._spans else step


def _by_row(values: Array, parameter: torch.Tensor) -> torch.Tensor:
    return to_tensor(values).to(parameter.device).reshape(-1, *[1] * (parameter.ndim - 1))

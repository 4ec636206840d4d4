"""Records the PyTorch functions that a forward pass calls, whatever Python lies between them."""

import random
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from covey.core.examples import Array
from covey.learners.torch.runner import Runner
from covey.learners.torch.stacked.operators import Own
from covey.learners.torch.stacked.program import Call, Slot, Unstackable, leaves, mapped

# They tell of a tensor's form, and not of its values.
_QUESTIONS = {
    "__get__",
    "__len__",
    "size",
    "dim",
    "ndimension",
    "numel",
    "is_contiguous",
    "is_floating_point",
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclass(frozen=True)
class Recording:
    calls: list[Call]
    tensors: list[Tensor]  # by slot
    output: Slot
    drew: set[int]  # the positions of calls that took random numbers


def record(runner: Runner, own: Collection[str], x: Array) -> Recording:
    """`own` names the tensors that differ between clients. Any others count as constants."""
    module, inputs = runner.module, runner.inputs(x)
    hooked = any(getattr(layer, hooks) for layer in module.modules() for hooks in _HOOKS)
    if hooked or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in module.parameters()):
        raise Unstackable("the model has hooks")
    before, recorder = _python_state(module), _Recorder(inputs, {id(runner.tensor(n)): Own(n) for n in own})
    with torch.enable_grad(), recorder:
        output = module(inputs)
    if _python_state(module) != before:
        raise Unstackable("the model changes its attributes, or draws random numbers outside PyTorch")
    if recorder.trouble or not isinstance(slot := recorder.known.get(id(output)), Slot):
        raise Unstackable(recorder.trouble or "the model's output is not one tensor")
    return Recording(recorder.calls, recorder.tensors, slot, recorder.drew)


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Tensor, own: dict[int, Own]) -> None:
        self.known: dict[int, Own | Slot] = {**own, id(inputs): Slot(0)}
        self.tensors, self.trouble = [inputs], ""
        self.calls: list[Call] = []
        self.drew: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = mapped(lambda leaf: self.known.get(id(leaf), leaf), (args, kwargs or {}))
        constants = [leaf for leaf in leaves(named) if isinstance(leaf, Tensor)]
        before, versions = torch.get_rng_state(), [constant._version for constant in constants]
        result = func(*args, **(kwargs or {}))
        drew, name = not torch.equal(before, torch.get_rng_state()), func.__name__
        outputs = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        if versions != [constant._version for constant in constants]:
            self.trouble = self.trouble or f"{name} writes to a tensor that no client owns"
        if not any(isinstance(leaf, Own | Slot) for leaf in leaves(named)):
            self.trouble = self.trouble or (f"{name} draws random numbers" if drew else "")
        elif not outputs:
            self.trouble = self.trouble or ("" if name in _QUESTIONS else f"the model calls {name}")
        elif not torch.is_grad_enabled() or torch.is_autocast_enabled(outputs[0].device.type):
            self.trouble = self.trouble or "the model uses autocast, no_grad or an autograd function"
        else:
            self.drew |= {len(self.calls)} if drew else set()
            slots = [
                self._slot(tensor) for tensor in outputs if not isinstance(self.known.get(id(tensor)), Own)
            ]
            self.calls.append(Call(func, named[0], named[1], tuple(slots)))
        return result

    def _slot(self, tensor: Tensor) -> Slot:
        self.known[id(tensor)] = slot = Slot(len(self.tensors))
        self.tensors.append(tensor)  # which also keeps its id from being used again
        return slot


def _python_state(module: nn.Module) -> object:
    def glimpse(value: object) -> object:
        if isinstance(value, list | dict | set):
            return len(value)
        return value if isinstance(value, int | float | str) else None

    attributes = [[glimpse(value) for value in vars(layer).values()] for layer in module.modules()]
    numpy_state: Any = np.random.get_state()  # noqa: NPY002
    buffers = [id(buffer) for buffer in module.buffers()]
    return attributes, buffers, random.getstate(), numpy_state[1].tobytes(), numpy_state[2]

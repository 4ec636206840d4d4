"""Hands a module several inputs in the way that it takes them, and finds the logits in what it returns."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from covey.errors import InputError

_OUTPUT_NAMES = ("logits", "output", "outputs", "out", "prediction", "predictions", "pred")


def called(module: nn.Module, inputs: dict[str, Tensor]) -> Any:
    """As arguments, by name or in order, or all together if the module takes just one."""
    parameters = inspect.signature(module.forward).parameters
    variadic = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values())
    together = len(parameters) == 1 and not variadic
    if all(name.isdecimal() for name in inputs):
        return module(tuple(inputs.values())) if together else module(*inputs.values())
    return module(inputs) if together else module(**inputs)


def logits_of(returned: Any) -> Tensor:
    if isinstance(returned, Tensor):
        return returned
    named = (
        returned if isinstance(returned, Mapping) else {n: getattr(returned, n, None) for n in _OUTPUT_NAMES}
    )
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    for name in (*_OUTPUT_NAMES, *(tensors if len(tensors) == 1 else ())):
        if name in tensors:
            return tensors[name]
    if isinstance(returned, tuple | list) and returned and isinstance(returned[0], Tensor):
        return returned[0]
    raise InputError(
        f"The model returns {type(returned).__name__}, with no tensor that is clearly its output. Return a "
        "tensor, a tuple that begins with it, or a dictionary or object with `logits`."
    )

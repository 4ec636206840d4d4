"""What pruning needs to know of a module: which layers can run sparse, and the flow through its weights."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from covey.core.examples import Array
from covey.core.schema import Schema, Tensors
from covey.learners.torch.isolation import seeded
from covey.learners.torch.layout import forwarding
from covey.learners.torch.runner import Feeding, Runner


def with_kernels(schema: Schema, runner: Runner, x: Array) -> Schema:
    """Marks the weights of plain float32 layers that nothing but their own layer uses."""

    def detached(layer: nn.Linear | nn.Conv2d, input: torch.Tensor) -> torch.Tensor:
        if isinstance(layer, nn.Linear):
            return functional.linear(input, layer.weight.detach(), layer.bias)
        return functional.conv2d(
            input, layer.weight.detach(), layer.bias, layer.stride, layer.padding, layer.dilation
        )

    layers = {name: layer for name in schema.trainable if (layer := _plain_layer(schema, runner, name))}
    runner.module.zero_grad()
    with ExitStack() as stack:
        for layer in layers.values():
            stack.enter_context(forwarding(layer, partial(detached, layer)))
        if (total := runner.forward(x).sum()).requires_grad:
            total.backward()
    marked = {
        name: replace(schema[name], plain_layer=True)
        for name, layer in layers.items()
        if layer.weight.grad is None
    }
    return replace(schema, tensors={**schema.tensors, **marked})


def _plain_layer(schema: Schema, runner: Runner, name: str) -> nn.Linear | nn.Conv2d | None:
    spec, layer = schema[name], runner.module.get_submodule(name.rpartition(".")[0])
    if not spec.multiply_adds or spec.aliases or spec.dtype != np.float32 or "forward" in vars(layer):
        return None
    if type(layer) is nn.Conv2d:
        simple = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        return layer if simple and not layer.weight._backward_hooks else None
    return layer if type(layer) is nn.Linear and not layer.weight._backward_hooks else None


def synaptic_flow(module: nn.Module, shape: tuple[int, ...]) -> Callable[[Tensors], Tensors]:
    """A function from weights to |w · ∂Q/∂w|, where Q sums the outputs for all ones, with every |w|."""
    # In float64, because the product of a deep network's layers overflows 32 bits.
    runner = Runner(module.double().eval(), Feeding(torch.float64), torch.device("cpu"))

    def flow(weights: Tensors) -> Tensors:
        with seeded(0), torch.enable_grad():
            runner.load({name: np.asarray(np.abs(values)) for name, values in weights.items()})
            module.zero_grad()
            runner.forward(np.ones((1, *shape))).sum().backward()
            tensors = {name: runner.tensor(name) for name in weights}
            return {
                name: (t.detach() * t.grad).abs().numpy() for name, t in tensors.items() if t.grad is not None
            }

    return flow

"""Finds the layers that can compute on their active weights or their sketch alone."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from covey.core.examples import Array
from covey.core.schema import Schema
from covey.learners.torch.layout import forwarding
from covey.learners.torch.runner import Runner


def with_plain_layers(schema: Schema, runner: Runner, x: Array) -> Schema:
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
    spec, layer = schema[name], runner.layer_of(name)
    if not spec.multiply_adds or spec.aliases or spec.dtype != np.float32 or "forward" in vars(layer):
        return None
    if type(layer) is nn.Conv2d:
        simple = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        return layer if simple and not layer.weight._backward_hooks else None
    return layer if type(layer) is nn.Linear and not layer.weight._backward_hooks else None

"""Changes to a module that make it faster and leave its outputs as they are."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from torch.nn import functional

_VECTOR_WIDTH = 16


@contextmanager
def forwarding(layer: nn.Module, forward: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """While it is open, the layer computes by this function."""
    vars(layer)["forward"] = forward
    try:
        yield
    finally:
        del vars(layer)["forward"]


def arrange(module: nn.Module, channels_last: bool, pool_first: bool) -> None:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d) and isinstance(layer.weight, nn.Parameter):
            layer.weight.data = torch.empty_like(layer.weight, memory_format=layout).copy_(layer.weight.data)
            unpadded = layer.padding == (0, 0)
            if channels_last and unpadded and layer.kernel_size == (1, 1) and layer.stride != (1, 1):
                vars(layer)["_conv_forward"] = partial(_strided_pointwise, layer)
        elif pool_first and type(layer) is nn.Sequential:
            _pool_before_relu(layer)


def _strided_pointwise(
    layer: nn.Conv2d, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    if weight.shape[1] >= _VECTOR_WIDTH:
        return functional.conv2d(x, weight, bias, layer.stride, groups=layer.groups)
    # With fewer channels than a vector holds, oneDNN's strided backward pass writes past its buffer.
    return functional.conv2d(
        x[..., :: layer.stride[0], :: layer.stride[1]], weight, bias, groups=layer.groups
    )


def _pool_before_relu(layers: nn.Sequential) -> None:
    """The two commute, and after pooling there is a quarter as much to rectify."""
    named = list(layers._modules.items())
    for index in range(len(named) - 1):
        (_, first), (_, second) = named[index : index + 2]
        if type(first) is nn.ReLU and type(second) is nn.MaxPool2d:
            named[index : index + 2] = named[index + 1], named[index]
    layers._modules = OrderedDict(named)

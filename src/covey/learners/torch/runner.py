"""A module, with its tensors at hand by name and its inputs put in the form that it takes."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from covey.core.examples import Array
from covey.core.schema import Tensors
from covey.learners.torch.tensors import to_array, to_tensor


@dataclass(frozen=True)
class Feeding:
    input_dtype: torch.dtype
    channels_last: bool = False
    pool_first: bool = False


def _pool_before_relu(layers: nn.Sequential) -> None:
    """The two commute, and after pooling there is a quarter as much to rectify."""
    named = list(layers._modules.items())
    for index in range(len(named) - 1):
        (_, first), (_, second) = named[index : index + 2]
        if type(first) is nn.ReLU and type(second) is nn.MaxPool2d:
            named[index : index + 2] = named[index + 1], named[index]
    layers._modules = OrderedDict(named)


class Runner:
    def __init__(self, module: nn.Module, feeding: Feeding, device: torch.device) -> None:
        self.module, self.feeding, self.device = module.to(device), feeding, device
        layout = torch.channels_last if feeding.channels_last else torch.contiguous_format
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d) and isinstance(layer.weight, nn.Parameter):
                layer.weight.data = torch.empty_like(layer.weight, memory_format=layout).copy_(
                    layer.weight.data
                )
            elif feeding.pool_first and type(layer) is nn.Sequential:
                _pool_before_relu(layer)
        self._places: dict[str, tuple[nn.Module, str]] = {}
        for name, _ in (
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        ):
            owner, _, attribute = name.rpartition(".")
            self._places[name] = (module.get_submodule(owner), attribute)

    def tensor(self, name: str) -> torch.Tensor:
        # Looked up each time, because a forward pass may replace a buffer instead of writing to it.
        found: torch.Tensor = getattr(*self._places[name])
        return found

    def replace(self, name: str, tensor: torch.Tensor) -> None:
        setattr(*self._places[name], tensor)

    @torch.no_grad()
    def load(self, weights: Tensors) -> None:
        for name, values in weights.items():
            self.tensor(name).copy_(to_tensor(values))

    def read(self, names: tuple[str, ...]) -> Tensors:
        return {name: to_array(self.tensor(name)) for name in names}

    def forward(self, x: Array) -> torch.Tensor:
        layout = (
            torch.channels_last if self.feeding.channels_last and x.ndim == 4 else torch.contiguous_format
        )
        # Always a copy: a kernel may round differently on memory that is aligned differently.
        inputs = torch.empty(
            x.shape, dtype=self.feeding.input_dtype, device=self.device, memory_format=layout
        )
        outputs: torch.Tensor = self.module(inputs.copy_(to_tensor(x)))
        return outputs

    def targets(self, y: Array) -> torch.Tensor:
        return to_tensor(y).to(self.device)

    def forward_alone(self, x: Array) -> torch.Tensor:
        """A training pass on one example, which has no batch statistics, so running ones stand in."""
        paused = [m for m in self.module.modules() if isinstance(m, _BatchNorm) and m.training]
        for layer in paused:
            layer.training = False
        try:
            return self.forward(x)
        finally:
            for layer in paused:
                layer.training = True

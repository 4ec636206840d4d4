"""Builds a described network as a PyTorch module."""

from collections import OrderedDict

import torch
from torch import nn

from covey.core.schema import Shape
from covey.models import layers as described


class Block(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def build_network(network: described.Network) -> nn.Sequential:
    return _sequence(network.layers, network.input_shape)


def _sequence(layers: tuple[described.Layer, ...], shape: Shape) -> nn.Sequential:
    modules: OrderedDict[str, nn.Module] = OrderedDict()
    for name, layer in described.named(layers).items():
        modules[name] = _module(layer, shape)
        shape = described.output_shape(layer, shape)
    return nn.Sequential(modules)


def _module(layer: described.Layer, shape: Shape) -> nn.Module:
    match layer:
        case described.Conv(channels, kernel, stride, padding, bias, fan_out_init):
            conv = nn.Conv2d(shape[0], channels, kernel, stride, padding, bias=bias)
            if fan_out_init:
                nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
                if conv.bias is not None:
                    nn.init.zeros_(conv.bias)
            return conv
        case described.Linear(features):
            return nn.Linear(shape[0], features)
        case described.Norm("group", groups):
            return nn.GroupNorm(groups, shape[0])
        case described.Norm(kind):
            batch_norm = nn.BatchNorm1d if len(shape) == 1 else nn.BatchNorm2d
            return batch_norm(shape[0], track_running_stats=kind == "batch")
        case described.MaxPool(kernel, stride, padding, round_up):
            return nn.MaxPool2d(kernel, stride, padding, ceil_mode=round_up)
        case described.Dropout(share):
            return nn.Dropout(share)
        case described.Reshape(new):
            return nn.Unflatten(1, new[:2])
        case described.Relu():
            return nn.ReLU()
        case described.Flatten():
            return nn.Flatten()
        case described.GlobalPool():
            return nn.AdaptiveAvgPool2d(1)
        case described.Block(body, shortcut):
            return Block(_sequence(body, shape), _sequence(shortcut, shape))

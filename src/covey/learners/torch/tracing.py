"""Finds a module's coupled channel groups with torch-pruning, and writes them down as plain data."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch_pruning
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from covey.core.channels import ChannelGroup, Member
from covey.core.examples import Array
from covey.core.schema import Role, Schema
from covey.learners.torch.runner import Runner

_MAKERS = (_ConvNd, nn.Linear)
_PER_CHANNEL = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.PReLU)


class Uncuttable(Exception):
    """Its text completes "left whole, because"."""


@dataclass(frozen=True)
class Traced:
    group: ChannelGroup
    whole_norm_groups: frozenset[str]  # GroupNorm layers that lose whole groups, not a part of each


@dataclass(frozen=True)
class _Touch:
    """A layer that reads or gives the group's channels: row c of `positions` is where channel c is."""

    name: str
    layer: nn.Module
    reads: bool
    positions: Array


def trace(runner: Runner, schema: Schema, x: Array) -> tuple[list[Traced], dict[str, str]]:
    """The groups that look safe to cut, and why the other layers are not."""
    module, inputs = runner.module, runner.inputs(x)
    # The tracer follows gradients, and is blind to the input unless a neutral layer gives it one.
    entry = nn.PReLU(x.shape[1], init=1) if inputs.is_floating_point() else nn.Identity()
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        graph = torch_pruning.DependencyGraph().build_dependency(
            nn.Sequential(entry, module), inputs, verbose=False
        )
    names = {layer: name for name, layer in module.named_modules()}
    order = {name: place for place, name in enumerate(schema.layers)}
    found: list[Traced] = []
    whole: dict[str, str] = {}
    for name in sorted(names.values(), key=lambda name: order.get(name, -1)):
        layer = module.get_submodule(name)
        if isinstance(layer, nn.MultiheadAttention | nn.RNNBase | nn.Embedding):
            whole[name] = "attention, recurrent and embedding layers are not cut"
        taken = name in whole or any(name in traced.group.makers for traced in found)
        if taken or not isinstance(layer, _MAKERS) or _is_depthwise(layer):
            continue
        if layer not in graph.module2node:
            continue
        try:
            found.append(_traced(_touches(graph, layer, names), schema, order))
        except Uncuttable as reason:
            whole[name] = str(reason)
    return found, whole


def _touches(graph: Any, root: nn.Module, names: dict[nn.Module, str]) -> list[_Touch]:
    channels, touches = _width(root, reads=False), []
    cut = graph.get_pruner_of_module(root).prune_out_channels
    for item in graph.get_pruning_group(root, cut, list(range(channels))).items:
        layer = item.dep.target.module
        if isinstance(layer, nn.Parameter):
            raise Uncuttable("its outputs meet a parameter outside any standard layer")
        if isinstance(layer, nn.PReLU) and layer not in names:
            raise Uncuttable("its outputs are added to the model's input")
        if layer not in names or (isinstance(layer, nn.PReLU) and layer.num_parameters == 1):
            continue
        if not isinstance(layer, _MAKERS + _PER_CHANNEL) or len(getattr(layer, "normalized_shape", ())) > 1:
            raise Uncuttable(f"its outputs reach a {type(layer).__name__} layer")
        reads = isinstance(layer, _MAKERS) and not _is_depthwise(layer)
        reads = reads and not graph.is_out_channel_pruning_fn(item.dep.handler)
        pairs = np.array(sorted(set(zip(item.root_idxs, item.idxs, strict=False)))).reshape(-1, 2)
        even = len(pairs) and np.array_equal(pairs[:, 0], np.arange(channels).repeat(len(pairs) // channels))
        if not even or len(set(pairs[:, 1])) != len(pairs) or pairs[:, 1].max() >= _width(layer, reads):
            raise Uncuttable("its outputs are split, or mixed with part of another layer's")
        touches.append(_Touch(names[layer], layer, reads, pairs[:, 1].reshape(channels, -1)))
    if not any(touch.reads for touch in touches):
        raise Uncuttable("its outputs are the model's")
    return touches


def _traced(touches: list[_Touch], schema: Schema, order: dict[str, int]) -> Traced:
    makers = [
        t for t in touches if isinstance(t.layer, _MAKERS) and not t.reads and not _is_depthwise(t.layer)
    ]
    grouped = [touch for touch in touches if _groups(touch.layer) > 1]
    if any(
        t.positions.shape[1] > 1 or len(t.positions) != _width(t.layer, t.reads) for t in makers + grouped
    ):
        raise Uncuttable(
            "its outputs are only part of what a sum, a grouped convolution or a group norm takes"
        )
    channels, blocks = len(touches[0].positions), math.lcm(1, *(_groups(touch.layer) for touch in grouped))
    # Every block must lose the same positions. Or, under norms alone, whole groups can go, if that is finer.
    units, whole_norms = np.arange(channels).reshape(blocks, -1).T, frozenset[str]()
    coarsest = math.gcd(*(_groups(touch.layer) for touch in grouped))
    if coarsest >= len(units) and all(isinstance(touch.layer, nn.GroupNorm) for touch in grouped):
        units, whole_norms = np.arange(channels).reshape(coarsest, -1), frozenset(t.name for t in grouped)
    if len(units) < 2:
        raise Uncuttable("it has one output channel, or one in each group")
    members = {
        (member.tensor, member.axis): member
        for touch in touches
        for member in _members(
            replace(touch, positions=touch.positions[units].reshape(len(units), -1)), schema, whole_norms
        )
    }
    ordered = sorted({touch.name for touch in makers}, key=lambda name: order.get(name, -1))
    return Traced(ChannelGroup(tuple(ordered), tuple(members.values())), whole_norms)


def _members(touch: _Touch, schema: Schema, whole_norms: frozenset[str]) -> list[Member]:
    layer, members = touch.layer, []
    own = dict(layer.named_parameters()) | dict(layer.named_buffers())
    if isinstance(layer, _MAKERS) and not own.keys() <= {"weight", "bias"}:
        raise Uncuttable("it or a layer that reads it has tensors beyond a weight and a bias")
    for attribute, tensor in own.items():
        name = f"{touch.name}.{attribute}".lstrip(".")
        if not tensor.ndim or (touch.reads and attribute != "weight"):
            continue
        if name not in schema.tensors or schema[name].aliases or schema[name].role is Role.FROZEN:
            raise Uncuttable("its outputs touch a frozen or tied tensor")
        axis = int(tensor.ndim > 1 and touch.reads != getattr(layer, "transposed", False))
        axis = 0 if _is_depthwise(layer) else axis
        # A grouped convolution's second axis counts channels within a group.
        positions = np.array([np.unique(row % tensor.shape[axis]) for row in touch.positions])
        pools = isinstance(layer, nn.GroupNorm | nn.LayerNorm) and touch.name not in whole_norms
        members.append(Member(name, axis, positions, touch.reads, pools and attribute == "weight"))
    return members


def _is_depthwise(layer: nn.Module) -> bool:
    return isinstance(layer, _ConvNd) and 1 < layer.groups == layer.in_channels == layer.out_channels


def _groups(layer: nn.Module) -> int:
    if isinstance(layer, nn.GroupNorm):
        return layer.num_groups
    return layer.groups if isinstance(layer, _ConvNd) and not _is_depthwise(layer) else 1


def _width(layer: nn.Module, reads: bool) -> int:
    if isinstance(layer, _ConvNd):
        return layer.in_channels if reads else layer.out_channels
    if isinstance(layer, nn.Linear):
        return layer.in_features if reads else layer.out_features
    if isinstance(layer, nn.LayerNorm):
        return layer.normalized_shape[-1]
    sizes = (getattr(layer, name, None) for name in ("num_features", "num_channels", "num_parameters"))
    return int(next(size for size in sizes if size))

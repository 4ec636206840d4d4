"""Proves each traced cut with a trial pass: the slice must give what the full model gives when masked."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from covey.core.channels import ChannelMap
from covey.core.examples import Array
from covey.core.schema import Role, Schema, Tensors
from covey.core.slicing import slice_of
from covey.errors import describe
from covey.learners.torch.isolation import seeded
from covey.learners.torch.runner import Feeding, Runner
from covey.learners.torch.tensors import to_array
from covey.learners.torch.tracing import Traced, trace

_TOLERANCE = 2e-4


def find_channels(runner: Runner, schema: Schema, x: Array) -> tuple[ChannelMap, frozenset[str]]:
    """Also gives the GroupNorm layers that lose whole groups. The runner's module is used up."""
    floats = runner.feeding.input_dtype.is_floating_point
    feeding = Feeding(torch.float32) if floats else Feeding(runner.feeding.input_dtype)
    runner = Runner(runner.module.float(), feeding, runner.device)
    try:
        candidates, whole = trace(runner, schema, x)
    except Exception as error:
        return ChannelMap((), {"": f"tracing it failed with {describe(error)}"}), frozenset()
    trial, safe = _Trial(runner, schema, x), candidates
    if trial.fault(candidates):
        safe = []
        for candidate in candidates:
            if fault := trial.fault([*safe, candidate]):
                whole |= dict.fromkeys(candidate.group.makers, fault)
            else:
                safe.append(candidate)
    return ChannelMap(tuple(traced.group for traced in safe), whole), _whole_norm_groups(safe)


def _whole_norm_groups(cuts: list[Traced]) -> frozenset[str]:
    return frozenset().union(*(traced.whole_norm_groups for traced in cuts))


class _Trial:
    def __init__(self, runner: Runner, schema: Schema, x: Array) -> None:
        self._runner, self._schema, self._x = runner, schema, x
        self._rng = np.random.default_rng(0)
        # Random weights, because real starting ones can be zero or tiny, and would hide a wrong cut.
        self._weights = {name: self._random(schema[name].shape) for name in schema.trainable}
        self._weights |= {
            name: np.ones(schema[name].shape, np.float32) for name in schema.names(Role.STATISTIC)
        }

    def fault(self, cuts: list[Traced]) -> str | None:
        kept = [(traced.group, self._marks(traced.group.units)) for traced in cuts]
        masked = dict(self._weights)
        for group, marks in kept:
            for member in filter(lambda member: member.reads, group.members):
                masked[member.tensor] = masked[member.tensor].copy()
                np.moveaxis(masked[member.tensor], member.axis, 0)[member.positions[~marks].ravel()] = 0
        self._runner.feeding = replace(self._runner.feeding, whole_norm_groups=_whole_norm_groups(cuts))
        sliced = slice_of(self._schema, kept).project_all(self._weights)
        try:
            expected, found = self._outputs(masked, bare=True), self._outputs(sliced, bare=True)
            self._outputs(sliced, bare=False)
        except Exception as error:
            return f"a trial pass of the cut model failed with {describe(error)}"
        finally:
            self._runner.load(self._weights)
        if found.shape != expected.shape:
            return "cutting it changes the shape of the model's outputs"
        if not np.abs(found - expected).max() <= _TOLERANCE * np.abs(expected).max():
            return "the model mixes its channels in a way that a cut would change"
        return None

    def _outputs(self, weights: Tensors, bare: bool) -> Array:
        """If `bare`, without norms across channels, whose statistics rightly differ in a slice."""
        self._runner.load(weights)
        with ExitStack() as hooks, seeded(0), torch.enable_grad():
            for layer in self._runner.module.eval().modules():
                if bare and isinstance(layer, nn.GroupNorm | nn.LayerNorm):
                    hooks.enter_context(
                        layer.register_forward_hook(lambda _, inputs, output: inputs[0].tanh())
                    )
            return to_array(self._runner.forward(self._x))

    def _random(self, shape: tuple[int, ...]) -> Array:
        values = self._rng.random(shape, np.float32) - np.float32(0.5)
        return np.asarray(
            values * np.float32((24 / np.prod(shape[1:])) ** 0.5) if len(shape) > 1 else values + 0.75
        )

    def _marks(self, units: int) -> Array:
        # A share of its own for each group, so that two cannot pass by being equally wide.
        return self._rng.permutation(units) >= self._rng.integers(1, units // 2 + 1)

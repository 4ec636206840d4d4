"""Where a module comes from. A source can be sent to a worker, which builds its own copy."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import nn

from covey.core.schema import Shape
from covey.errors import require
from covey.learners.factories import building, built_by
from covey.learners.torch.isolation import seeded
from covey.learners.torch.networks import build_network
from covey.loading import locate
from covey.models.layers import Network


@dataclass(frozen=True)
class ModelSource:
    """`model` is a described network, `module:factory`, `file.py:factory`, a factory or a module."""

    model: Network | str | nn.Module | Callable[..., nn.Module]
    input_shape: Shape
    outputs: int
    seed: int

    def build(self, hollow: bool = False) -> nn.Module:
        """If `hollow`, a given module is copied without its weights."""
        model = locate(self.model, "model") if isinstance(self.model, str) else self.model
        require(
            isinstance(model, Network) or callable(model),
            f"A model is a torch.nn.Module or a function that returns one, not {type(model).__name__}.",
        )
        with seeded(self.seed):
            if isinstance(model, Network):
                return build_network(model)
            if isinstance(model, nn.Module):
                with building():
                    return _copied(model, hollow)
            module: nn.Module = built_by(model, self.input_shape, self.outputs)
        require(
            isinstance(module, nn.Module),
            f"The model's factory returned {type(module).__name__}; it must return a torch.nn.Module.",
        )
        return module

    def unshared(self) -> "ModelSource":
        """If the factory hands out layers that exist already, as `lambda: net` does, a source of copies."""
        if isinstance(self.model, Network | nn.Module):
            return self
        first, second = self.build(), self.build()
        shared = {id(p) for p in first.parameters()} & {id(p) for p in second.parameters()}
        return replace(self, model=first) if shared else self


def _copied(module: nn.Module, hollow: bool) -> nn.Module:
    parameters = module.parameters() if hollow else ()
    return copy.deepcopy(module, {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in parameters})

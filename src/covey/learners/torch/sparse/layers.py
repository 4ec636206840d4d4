"""Stands a vector of active weights in for a layer's dense one, for the length of a task."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from covey.core.examples import Array
from covey.learners.torch.sparse.products import Pattern, Window, csr_product, kernel_product
from covey.learners.torch.tensors import to_tensor


def pattern_of(layer: nn.Module, active: Array) -> Pattern:
    if isinstance(layer, nn.Conv2d):
        return Pattern(active, Window(tuple(layer.weight.shape), layer.stride, layer.dilation))  # type: ignore[arg-type]
    assert isinstance(layer, nn.Linear)
    return Pattern(active, Window((layer.out_features, layer.in_features, 1, 1)))


class SparseLayer:
    """If `recording`, it keeps each pass's inputs and output gradients, from which `gradient` comes."""

    def __init__(
        self,
        layer: nn.Linear | nn.Conv2d,
        pattern: Pattern,
        values: Array,
        channels_last: bool,
        recording: bool,
    ) -> None:
        self.layer, self._pattern, self._recording = layer, pattern, recording
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        self.values = to_tensor(values).to(layer.weight.device, copy=True).requires_grad_()
        self.product = kernel_product if self.values.device.type == "cpu" else csr_product
        self._passes: list[tuple[torch.Tensor, torch.Tensor]] = []

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        layer = self.layer
        if isinstance(layer, nn.Linear):
            x = input.reshape(-1, layer.in_features, 1, 1)
        else:
            height, width = (int(pixels) for pixels in layer.padding)
            x = functional.pad(input, (width, width, height, height)) if height or width else input
        product = self.product(x, self.values, self._pattern)
        if self._recording:
            product.register_hook(lambda gradient: self._passes.append((x.detach(), gradient.clone())))
        # Always a new tensor, which an in-place activation may then overwrite.
        output = product.clone() if layer.bias is None else product + layer.bias[:, None, None]
        if isinstance(layer, nn.Linear):
            return output.reshape(*input.shape[:-1], -1).contiguous()
        return output.contiguous(memory_format=self._layout)

    def gradient(self) -> torch.Tensor:
        """Of every weight, pruned ones too, summed over the passes since the last call in one product."""
        passes, self._passes, window = self._passes, [], self._pattern.window
        if not passes:
            return torch.zeros_like(self.layer.weight)
        if isinstance(self.layer, nn.Linear):
            inputs, gradients = (torch.cat(parts).flatten(1) for parts in zip(*passes, strict=True))
            return gradients.T @ inputs
        options = {"stride": window.stride, "dilation": window.dilation}
        return torch.stack(
            [conv2d_weight(x.contiguous(), window.shape, g.contiguous(), **options) for x, g in passes]
        ).sum(0)

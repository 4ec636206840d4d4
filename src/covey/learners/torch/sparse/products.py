"""A sparse layer's product and its two gradients: in numba on a CPU, and in torch's CSR elsewhere.

Inputs are (examples, channels, height, width), already padded. A linear layer's are one pixel.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from covey.core.examples import Array
from covey.learners.torch.sparse import kernels

_VECTOR = 8
_WIDEST_PANEL = 32


@dataclass(frozen=True)
class Window:
    shape: tuple[int, int, int, int]  # of the weight
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)

    def output_size(self, size: tuple[int, ...]) -> tuple[int, int]:
        spans = (d * (k - 1) for d, k in zip(self.dilation, self.shape[2:], strict=True))
        height, width = ((n - span - 1) // s + 1 for n, span, s in zip(size, spans, self.stride, strict=True))
        return height, width


class Pattern:
    """Where the active weights are, by row."""

    def __init__(self, active: Array, window: Window) -> None:
        self.window, self.active = window, active
        self.width = int(np.prod(window.shape[1:]))
        self.rows = np.searchsorted(active, np.arange(window.shape[0] + 1) * self.width).astype(np.uint32)
        self.columns = (
            active - np.repeat(np.arange(window.shape[0]) * self.width, np.diff(self.rows))
        ).astype(np.int32)
        self._layouts: dict[tuple[int, ...], tuple[Array, Array]] = {}

    def layout(self, height: int, width: int, lanes: int) -> tuple[Array, Array]:
        """Each weight's offset and each output position's origin, in an input of (c, h, w, lanes)."""
        if (height, width, lanes) not in self._layouts:
            window = self.window
            channel, row, column = np.indices(window.shape[1:]).reshape(3, -1)
            offsets = (channel * height + row * window.dilation[0]) * width + column * window.dilation[1]
            top, left = np.indices(window.output_size((height, width))).reshape(2, -1)
            origins = top * window.stride[0] * width + left * window.stride[1]
            self._layouts[height, width, lanes] = (
                (offsets * lanes).astype(np.uint32)[self.columns],
                origins * lanes,
            )
        return self._layouts[height, width, lanes]


class KernelProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, values: torch.Tensor, pattern: Pattern) -> torch.Tensor:
        count, panels = len(x), -(-len(x) // _WIDEST_PANEL)
        lanes = -(-count // (panels * _VECTOR)) * _VECTOR
        offsets, origins = pattern.layout(x.shape[2], x.shape[3], lanes)
        inputs = _panels(x, panels, lanes, (1, 2, 3))
        outputs = torch.empty(
            panels, *pattern.window.output_size(x.shape[2:]), pattern.window.shape[0], lanes
        )
        ctx.arguments = arguments = (pattern.rows, offsets, values.detach().numpy(), origins)
        for panel, result in zip(inputs.flatten(1).numpy(), outputs.flatten(1).numpy(), strict=True):
            kernels.forward(*arguments, panel, result, (0,) * lanes)
        ctx.inputs = inputs
        # Channels last, like the dense layers around it.
        result = torch.empty(count, *outputs.shape[1:4])
        for panel, rows in zip(outputs, result.split(lanes), strict=False):
            rows.copy_(panel.movedim(-1, 0)[: len(rows)])
        return result.permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor, None]:
        inputs = ctx.inputs
        panels, lanes = len(inputs), inputs.shape[-1]
        dx = torch.zeros_like(inputs) if ctx.needs_input_grad[0] else torch.empty(panels, 0)
        dvalues = torch.zeros(len(ctx.arguments[2]))
        flat = (
            tensor.flatten(1).numpy() for tensor in (inputs, _panels(gradient, panels, lanes, (2, 3, 1)), dx)
        )
        for panel, dy, dpanel in zip(*flat, strict=True):
            rows, offsets, values, origins = ctx.arguments
            kernels.backward(rows, offsets, values, origins, panel, dy, dvalues.numpy(), dpanel, (0,) * lanes)
        if not ctx.needs_input_grad[0]:
            return None, dvalues, None
        return (
            dx.permute(0, 4, 2, 3, 1).flatten(0, 1)[: len(gradient)].contiguous().permute(0, 3, 1, 2),
            dvalues,
            None,
        )


def _panels(x: torch.Tensor, panels: int, lanes: int, axes: tuple[int, int, int]) -> torch.Tensor:
    """The examples in panels of `lanes`, innermost, and filled up with zeros."""
    result = torch.zeros(panels, *(x.shape[axis] for axis in axes), lanes)
    for panel, examples in zip(result, x.detach().split(lanes), strict=False):
        panel[..., : len(examples)] = examples.permute(*axes, 0)
    return result


class CsrProduct(torch.autograd.Function):
    """The matrix times columns of inputs."""

    @staticmethod
    def forward(ctx: Any, columns: torch.Tensor, values: torch.Tensor, pattern: Pattern) -> torch.Tensor:
        rows, places = (
            torch.tensor(part.astype(np.int32), device=values.device)
            for part in (pattern.rows, pattern.columns)
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")
            ctx.matrix = torch.sparse_csr_tensor(
                rows, places, values.detach(), (pattern.window.shape[0], pattern.width)
            )
        ctx.save_for_backward(columns)
        product: torch.Tensor = ctx.matrix @ columns
        return product

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor, None]:
        (columns,), gradient = ctx.saved_tensors, gradient.contiguous()
        dvalues = torch.sparse.sampled_addmm(ctx.matrix, gradient, columns.T, beta=0).values()
        return ctx.matrix.t() @ gradient if ctx.needs_input_grad[0] else None, dvalues, None


def kernel_product(x: torch.Tensor, values: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    product: torch.Tensor = KernelProduct.apply(x, values, pattern)
    return product


def csr_product(x: torch.Tensor, values: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    window = pattern.window
    patches = (
        functional.unfold(x, window.shape[2:], window.dilation, stride=window.stride)
        if x.shape[2:].numel() > 1
        else x.flatten(2)
    )
    product: torch.Tensor = CsrProduct.apply(patches.transpose(0, 1).flatten(1).contiguous(), values, pattern)
    return product.reshape(-1, len(x), *window.output_size(x.shape[2:])).transpose(0, 1)

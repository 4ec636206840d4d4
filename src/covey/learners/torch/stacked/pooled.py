"""The fused convolution and pooling, as an operator that autograd can use."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from covey.learners.torch.stacked import kernels
from covey.learners.torch.vectors import WIDEST_REGISTER


class PooledConvolution(torch.autograd.Function):
    """`x` has each client's examples in turn. `weight` and `bias` have a first axis of clients."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int], relu: bool, counts: Any
    ) -> Tensor:
        clients, outputs, channels, height, width = weight.shape
        image = (x.shape[2] + 2 * padding[0], x.shape[3] + 2 * padding[1], channels)
        examples, pooled = len(x) // clients, ((image[0] - height + 1) // 2, (image[1] - width + 1) // 2)
        flat = torch.zeros(clients, examples * image[0] * image[1] * channels + kernels.SLACK)
        _interior(flat, image, padding).copy_(x.unflatten(0, (clients, examples)))
        taps = weight.detach().permute(0, 1, 3, 4, 2).contiguous().flatten(3)
        lanes = 8 if outputs <= 8 else 16 if outputs % (2 * WIDEST_REGISTER) else 2 * WIDEST_REGISTER
        y, winners = (torch.empty(len(x), *pooled, -(-outputs // lanes) * lanes) for _ in range(2))
        values, corners = (t.numpy().reshape(clients, examples, *y.shape[1:]) for t in (y, winners))
        biases = bias.detach().contiguous().numpy()
        kernels.forward(
            flat.numpy(), image, counts, taps.numpy(), biases, relu, values, corners, (0,) * lanes
        )
        ctx.kept = flat, image, padding, counts, taps, corners
        # Detached, because autograd forbids in-place changes to a view that was made in here.
        return y[..., :outputs].permute(0, 3, 1, 2).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        flat, image, padding, counts, taps, winners = ctx.kept
        clients, outputs, height, span = taps.shape
        padded = functional.pad(taps, (0, -span % 8)) if span % 8 else taps
        dtaps, dbias = torch.zeros_like(padded), torch.zeros(clients, outputs)
        dflat = torch.zeros(clients, flat.shape[1] if ctx.needs_input_grad[0] else 0)
        slopes = np.ascontiguousarray(dy.permute(0, 2, 3, 1).numpy()).reshape(*winners.shape[:-1], outputs)
        results = dtaps.numpy(), dbias.numpy(), dflat.numpy()
        kernels.backward(
            flat.numpy(), image, counts, padded.numpy(), winners, slopes, *results, (0,) * (8 * height)
        )
        dx = _interior(dflat, image, padding).flatten(0, 1) if ctx.needs_input_grad[0] else None
        dweight = dtaps[..., :span].unflatten(3, (-1, image[2])).permute(0, 1, 4, 2, 3)
        return dx, dweight, dbias, None, None, None


def _interior(flat: Tensor, image: tuple[int, int, int], padding: tuple[int, int]) -> Tensor:
    """The unpadded images, as (clients, examples, channels, rows, columns)."""
    images, (top, left) = flat[:, : -kernels.SLACK].view(len(flat), -1, *image), padding
    return images[:, :, top : image[0] - top, left : image[1] - left].permute(0, 1, 4, 2, 3)

"""Counts the multiply-adds that a forward pass really performs, by watching PyTorch's operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def _product(left: int) -> Callable[[Any, Any], int]:
    return lambda args, result: int(result.numel() * args[left].shape[-1])


def _convolution(args: Any, result: Any) -> int:
    transposed = args[6]
    return int((args[0] if transposed else result).numel() * args[1].shape[1:].numel())


def _attention(args: Any, result: Any) -> int:
    query, key, value = args[:3]
    return int(query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def _recurrent(args: Any, result: Any) -> int:
    return int(args[0].shape[:-1].numel() * (args[1].numel() + args[2].numel()))


_COSTS: dict[str, Callable[[Any, Any], int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _product(1)),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "mkldnn_rnn_layer": _recurrent,
}


# torch's own FlopCounterMode misses attention and LSTMs on a CPU, and spends seconds importing the compiler.
class _Counter(TorchDispatchMode):
    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if cost := _COSTS.get(func.overloadpacket.__name__):
            self.total += cost(args, result)
        return result


def count_multiply_adds(forward: Callable[[], object]) -> int:
    # With gradients on, as in training: otherwise PyTorch takes fused paths that hide their products.
    with torch.enable_grad(), _Counter() as counter:
        forward()
    return int(counter.total)

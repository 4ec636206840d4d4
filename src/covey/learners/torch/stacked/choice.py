"""Whether a model trains stacked under a plan, and how many clients at once."""

import math
from dataclasses import replace

import torch

from covey.core.batches import batch_sizes
from covey.core.learner import Adjustments, Lesson
from covey.core.local import Local
from covey.core.schema import Tensors
from covey.learners.torch.learner import TorchLearner, TorchModel
from covey.learners.torch.stacked import operators
from covey.learners.torch.stacked.program import Unstackable
from covey.learners.torch.stacked.stack import deferrable, factorable

WIDEST = 32
_CACHED_VALUES = 3_000_000  # of weights and activations, which the last cache should hold
_DEVICE_VALUES = 200_000_000  # the same on an accelerator, where only its memory limits them
_LARGE_LAYER = 1_000_000  # weights, from which deferring pays even for one client
_FEW_MULTIPLY_ADDS = 2e6  # in a batch's unfused convolutions, which then cost less than calling them


def with_stack(
    model: TorchModel, weights: Tensors, local: Local, examples: int, together: int, on_cpu: bool
) -> tuple[TorchModel, str]:
    """The model with its `stack` set, and a line for the log.

    A typical client has `examples`, and a worker gets at most `together` clients at once.
    """
    if model.blank.dtype.names or callable(local.loss):
        cause = "the loss is your own" if callable(local.loss) else "the model has several inputs"
        return model, f"Clients train one by one, because {cause}."
    schema = model.schema
    own = {name: weights[name] for name in schema.trainable + schema.buffers}
    learner = TorchLearner(model, torch.device("cpu"), {n: v for n, v in weights.items() if n not in own})
    try:
        with model.isolated():
            program = learner.program(own, training=True, fuse=on_cpu)
    except Unstackable as reason:
        return model, f"Clients train one by one, because {reason}."
    sizes = batch_sizes(examples, local, schema.needs_pairs)
    lesson = Lesson(own, (), local, local.lr, 0, Adjustments({}))
    deferred = {name for name in factorable(program, lesson) if deferrable(program, lesson, name, sum(sizes))}
    activations = sum(math.prod(program.shapes[slot]) for call in program.calls for slot in call.outputs)
    values = sum(v.size for name, v in own.items() if name not in deferred) + sizes[0] * activations
    values += sum(sum(sizes) * sum(own[name].shape) for name in deferred)

    def work(function: object) -> float:
        weights = (w for call in program.calls if call.function is function for w in call.uses(operators.Own))
        return sum(schema[weight.name].multiply_adds for weight in weights)

    large = [name for name in deferred if own[name].size >= _LARGE_LAYER]
    helped = work(operators.pooled_convolution) + sum(schema[name].multiply_adds for name in large)
    if on_cpu and work(operators.convolution) > max(helped, _FEW_MULTIPLY_ADDS / sizes[0]):
        return (
            model,
            "Clients train one by one, because on a CPU these convolutions gain nothing by stacking.",
        )
    width = min(WIDEST, together, _CACHED_VALUES // values if on_cpu else _DEVICE_VALUES // values)
    if width < 2 and not helped:
        cause = "few work at once" if together < 2 else "one client's step is large enough by itself"
        return model, f"Clients train one by one, because {cause}."
    width = max(width, 1)
    how = f"up to {width} in one pass" if width > 1 else "one at a time, on fused kernels"
    return replace(model, stack=width), f"Clients train stacked, {how}: the model's traced graph allows it."

"""Fits a generator to one client's examples, and draws samples like them."""

import numpy as np
import torch

from covey.core.examples import Array, Examples
from covey.core.learner import (
    FORWARD_OPERATIONS,
    TRAINING_OPERATIONS,
    Adjustments,
    Generator,
    Lesson,
    Samples,
)
from covey.core.local import Local
from covey.core.rates import Cosine
from covey.learners.torch.generators import Autoencoder, Diffusion
from covey.learners.torch.isolation import seed_all
from covey.learners.torch.operations import count_multiply_adds
from covey.learners.torch.stepping import Stepper
from covey.learners.torch.tensors import to_array

_BATCH = 64
_SAMPLING_BATCH = 256
_LOCAL = Local(optimizer="adam", lr=3e-3)


def synthesize(
    generator: Generator, examples: Examples, labels: Array, seed: int, device: torch.device
) -> Samples:
    seed_all(device, seed)
    real, real_labels = examples.take()
    bounded = real.dtype == np.uint8
    offset, scale = (0.0, 255.0) if bounded else (real.mean(0, np.float64), real.std(0, np.float64))
    x = torch.tensor((real - offset) / np.where(scale, scale, 1), dtype=torch.float32, device=device)
    y, wanted = (torch.tensor(numbers, device=device) for numbers in (real_labels, labels))
    arguments = (real.shape[1:], int(real_labels.max()) + 1, bounded)
    model = (
        Autoencoder(*arguments)
        if generator.kind == "vae"
        else Diffusion(*arguments, generator.sampling_steps)
    )
    model.to(device)

    stepper = Stepper(
        dict(model.named_parameters()), Lesson({}, (), _LOCAL, _LOCAL.lr, seed, Adjustments({}))
    )
    batch, decay = min(_BATCH, len(x)), Cosine(generator.steps)
    with torch.enable_grad():
        for step in range(generator.steps):
            rows = torch.randint(len(x), (batch,), device=device)
            loss = model.loss(x[rows], y[rows])
            loss.backward()
            stepper.lr = _LOCAL.lr * decay.factor(step)
            stepper.step()
    with torch.no_grad():
        drawn = to_array(torch.cat([model.sample(some) for some in wanted.split(_SAMPLING_BATCH)]))
    if not np.isfinite(drawn).all():
        raise FloatingPointError("the generator diverged")

    fitting = count_multiply_adds(lambda: model.loss(x[:1], y[:1])) * batch * generator.steps
    sampling = count_multiply_adds(lambda: model.sample(y[:1])) * len(labels)
    samples = drawn * scale + offset
    return Samples(
        (samples.round() if bounded else samples).astype(real.dtype),
        float(loss.detach()),
        TRAINING_OPERATIONS * fitting + FORWARD_OPERATIONS * sampling,
    )

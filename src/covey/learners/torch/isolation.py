"""Keeps Covey's use of global random state and threads apart from the user's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def isolated() -> Iterator[None]:
    """One thread, as in a worker, because the number of threads changes how sums round."""
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_rng_state(state)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds every generator that a model's factory might draw from."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    with isolated():
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


def seed_device(device: torch.device, seed: int) -> None:
    # torch.manual_seed would also visit every accelerator, which costs a millisecond.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)

"""Keeps Covey's use of global random state and threads apart from the user's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def isolated() -> Iterator[None]:
    """One thread, as in a worker, because the number of threads changes how sums round."""
    threads, python_state, torch_state = torch.get_num_threads(), random.getstate(), torch.get_rng_state()
    numpy_state = np.random.get_state()  # noqa: NPY002
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        torch.set_rng_state(torch_state)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with isolated():
        seed_all(torch.device("cpu"), seed)
        yield


def seed_all(device: torch.device, seed: int) -> None:
    """Seeds every global generator that a model might draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    # torch.manual_seed would also visit every accelerator, which costs a millisecond.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)

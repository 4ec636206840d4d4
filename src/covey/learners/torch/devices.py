"""Spreads the processes of one machine over its devices."""

import torch


def device_for(index: int, devices: tuple[str, ...]) -> str:
    """A bare `cuda` stands for all the GPUs that this process can see."""
    if devices == ("cuda",) and torch.cuda.device_count():
        return f"cuda:{index % torch.cuda.device_count()}"
    return devices[index % len(devices)]

"""The data, networks and local training that every peer uses, so that only the framework differs."""

import gzip
import os
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from workloads import LEARNING_RATE, Workload

_IMAGE_HEADER_BYTES = 16
_LABEL_HEADER_BYTES = 8


def build_network(name: str) -> nn.Module:
    torch.manual_seed(0)
    match name:
        case "mlp":
            return nn.Sequential(*_dense(784, 200, 200, 10))
        case "lenet":
            return nn.Sequential(
                *_stage(1, 6, padding=0), *_stage(6, 16, padding=0), *_dense(256, 120, 84, 10)
            )
        case "conv2":
            return nn.Sequential(
                *_stage(1, 32, padding=2), *_stage(32, 64, padding=2), *_dense(3136, 2048, 10)
            )
    raise ValueError(f"No network is named {name!r}.")


def _stage(inputs: int, outputs: int, padding: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel_size=5, padding=padding), nn.ReLU(), nn.MaxPool2d(2)]


def _dense(*widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten(), nn.Linear(widths[0], widths[1])]
    for index in range(1, len(widths) - 1):
        layers += [nn.ReLU(), nn.Linear(widths[index], widths[index + 1])]
    return layers


@cache
def worker_network(name: str) -> nn.Module:
    """One network for each process, because building one for each task would be charged to the framework."""
    return build_network(name)


@cache
def load_split(split: str) -> tuple[Tensor, Tensor]:
    """`train` or `t10k`, shuffled once so that any run of examples is an IID shard."""
    folder = Path(os.environ["COVEY_DATA"]) / "fashion-mnist"
    pixels = _read_idx(folder / f"{split}-images-idx3-ubyte.gz", _IMAGE_HEADER_BYTES).reshape(-1, 1, 28, 28)
    labels = _read_idx(folder / f"{split}-labels-idx1-ubyte.gz", _LABEL_HEADER_BYTES)
    shuffle = np.random.default_rng(0).permutation(len(labels))
    return torch.from_numpy(pixels[shuffle]).float().div_(255), torch.from_numpy(labels[shuffle]).long()


def _read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), dtype=np.uint8)[header_bytes:]


def pick_clients(workload: Workload, round_number: int) -> list[int]:
    rng = np.random.default_rng([1, round_number])
    return [int(client) for client in rng.choice(workload.clients, workload.per_round, replace=False)]


def client_examples(workload: Workload, round_number: int, client: int) -> tuple[Tensor, Tensor]:
    """The examples that the client trains on in this round, in order."""
    images, labels = load_split("train")
    shard_size = len(labels) // workload.clients
    order = np.random.default_rng([2, round_number, client]).permutation(shard_size)
    if workload.local_steps is not None:
        order = order[: workload.local_steps * workload.batch_size]
    rows = torch.from_numpy(order + client * shard_size)
    return images[rows], labels[rows]


def train_client(network: nn.Module, workload: Workload, round_number: int, client: int) -> None:
    images, labels = client_examples(workload, round_number, client)
    optimizer = torch.optim.SGD(network.parameters(), lr=LEARNING_RATE)
    for start in range(0, len(labels), workload.batch_size):
        batch = slice(start, start + workload.batch_size)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimizer.step()


def final_accuracy(network: nn.Module) -> float:
    images, labels = load_split("t10k")
    with torch.inference_mode():
        # Small batches keep the evaluation from setting the peak of memory.
        guesses = torch.cat([network(batch).argmax(dim=1) for batch in images.split(100)])
    return float((guesses == labels).double().mean())

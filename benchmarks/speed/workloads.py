"""The fixed workloads: FedAvg with plain SGD on equal IID shards of Fashion-MNIST."""

from dataclasses import dataclass

LEARNING_RATE = 0.05
PEER_WORKERS = 2


@dataclass(frozen=True)
class Workload:
    model: str
    clients: int
    per_round: int
    batch_size: int
    local_steps: int | None  # None is one epoch
    rounds: int


WORKLOADS = {
    "many-small": Workload("mlp", clients=1000, per_round=100, batch_size=10, local_steps=None, rounds=20),
    "cnn": Workload("lenet", clients=100, per_round=10, batch_size=32, local_steps=None, rounds=20),
    "heavy": Workload("conv2", clients=100, per_round=10, batch_size=20, local_steps=5, rounds=5),
}

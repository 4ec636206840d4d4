"""FedAvg with no framework: one process trains the clients in turn, on several threads."""

import torch

from peer_training import build_network, final_accuracy, pick_clients, train_client
from peer_trial import Trial
from workloads import PEER_WORKERS


def main() -> None:
    torch.set_num_threads(PEER_WORKERS)
    trial = Trial.from_command_line()
    workload = trial.workload
    network = build_network(workload.model)
    live = [parameter.detach() for parameter in network.parameters()]
    weights = [tensor.clone() for tensor in live]
    for round_number in range(1, workload.rounds + 1):
        mean = [torch.zeros_like(tensor) for tensor in live]
        for client in pick_clients(workload, round_number):
            _copy(weights, into=live)
            train_client(network, workload, round_number, client)
            for total, trained in zip(mean, live, strict=True):
                total.add_(trained, alpha=1 / workload.per_round)
        weights = mean
        trial.end_round()
    _copy(weights, into=live)
    trial.finish(final_accuracy(network))


def _copy(sources: list[torch.Tensor], into: list[torch.Tensor]) -> None:
    for source, target in zip(sources, into, strict=True):
        target.copy_(source)


if __name__ == "__main__":
    main()

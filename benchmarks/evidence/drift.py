"""Rounds and bytes to a fixed accuracy on Fashion-MNIST at Dirichlet 0.1, at equal momentum and tuning."""

import trials

BASE = {
    "data": "fashion-mnist",
    "model": "mlp",
    "clients": 10,
    "partition": "dirichlet:0.1",
    "local_steps": 100,
    "batch_size": 32,
    "target_accuracy": 0.83,
    "rounds": 150,
}
METHODS = {
    "FedAvg": {"algorithm": "fedavg"},
    "SCAFFOLD": {"algorithm": "scaffold"},
    "FedPVR": {"algorithm": "fedpvr"},
    "FedAvg with shuffling": {"algorithm": "fedavg", "synthetic": "vae"},
}
GRID = [{"lr": lr} for lr in (0.1, 0.2, 0.05)]


def main() -> None:
    arguments = trials.parser(__doc__, "drift").parse_args()
    rows = trials.tuned_rows(arguments, BASE, METHODS, dict.fromkeys(METHODS, GRID), "rounds", "rounds")
    trials.print_table(["Method", "Tuned", "Rounds", "MB"], rows)


if __name__ == "__main__":
    main()

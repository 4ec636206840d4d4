"""Simulated time and bytes to a fixed accuracy, with speeds spread 8 to 1 and labels tied to speed."""

import trials

BASE = {
    "data": "fashion-mnist",
    "model": "mlp",
    "clients": 104,
    "per_round": 8,
    "partition": "speed-tied:8",
    "fleet": "stragglers",
    "local_steps": 20,
    "batch_size": 32,
    "eval_every": 4,
    "target_accuracy": 0.7,
    "target_window": 3,
    "max_seconds": 100,
}
ALGORITHMS = ("fedavg", "fedasync", "fedbuff", "asyncdrop", "hetero-asyncdrop")
METHODS = {name: {"algorithm": name} for name in ALGORITHMS} | {
    "asyncdrop, width=0.5": {"algorithm": "asyncdrop", "width": 0.5},
}
RATES = (0.15, 0.05)
# One further choice each, of how far a reply moves the model.
STEPS = {
    "fedavg": [{"server_lr": 1.0}, {"server_lr": 1.5}],
    "fedbuff": [{"staleness": "constant"}, {"staleness": "polynomial"}],
}
MIXING = [{"alpha": 0.15}, {"alpha": 0.5}]


def main() -> None:
    arguments = trials.parser(__doc__, "stragglers").parse_args()
    grids = {
        name: [{"lr": lr} | step for step in STEPS.get(name, MIXING) for lr in RATES] for name in METHODS
    }
    rows = trials.tuned_rows(arguments, BASE, METHODS, grids, "simulated_seconds", "max_seconds")
    trials.print_table(["Algorithm", "Tuned", "Simulated seconds", "MB"], rows)


if __name__ == "__main__":
    main()

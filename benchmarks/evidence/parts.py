"""What codecs, privacy and robust merges cost and give, for an MLP on Fashion-MNIST over three seeds."""

import argparse
import statistics

import trials

BASE = {"data": "fashion-mnist", "model": "mlp", "lr": 0.1, "local_steps": 10}
CODECS = [
    {},
    *(
        {"uplink": codec}
        for codec in (
            "float16",
            "8bit",
            "4bit",
            "topk:0.05",
            "topk:0.1+4bit",
            "topk:0.05+8bit",
            "topk:0.01+4bit",
        )
    ),
    {"uplink": "topk:0.05+8bit", "error_feedback": False},
    {"downlink": "8bit"},
    {"downlink": "4bit"},
    {"downlink": "4bit", "downlink_changes": True},
    {"uplink": "topk:0.1+4bit", "downlink": "topk:0.1+4bit"},
]
MERGES = ("mean", "median", "trimmed-mean", "krum", "multi-krum", "norm-bound")
FAULTS = ("flip-labels", "scaled:-10", "random:1")


def over_seeds(arguments: argparse.Namespace, folder: str, base: dict, choices: list[dict]) -> list[list]:
    """For each choice, the summaries of its runs."""
    plans = {trials.spelled(choice) or "plain": choice for choice in choices}
    common = BASE | base | {"eval_every": base["rounds"]}
    runs = trials.compared(arguments, folder, plans, trials.SEEDS, common)
    return [[run.summary for run in own] for own in runs.values()]


def codecs(arguments: argparse.Namespace) -> None:
    found = over_seeds(
        arguments, "codecs", {"clients": 20, "partition": "dirichlet:1", "rounds": 100}, CODECS
    )
    dense, rows = found[0][0]["bytes_up"], []
    for choice, own in zip(CODECS, found, strict=True):
        down, up = own[0]["bytes_down"], own[0]["bytes_up"]
        name = f"`{trials.spelled(choice)}`" if choice else "none"
        rows.append([name, f"{down / 1e6:.1f}", f"{up / 1e6:.1f}", f"{dense / up:.1f}x", accuracy(own)])
    trials.print_table(["Settings", "MB down", "MB up", "Less upload", "Accuracy, %"], rows)


def privacy(arguments: argparse.Namespace) -> None:
    base = {"clients": 1000, "per_round": 100, "rounds": 40, "local_steps": 6, "batch_size": 10}
    budgets = [{"epsilon": epsilon, "privacy_clip": 0.5} for epsilon in (8, 1, 0.25)]
    plain, *private = over_seeds(arguments, "privacy", base, [{}, *budgets])
    rows = [
        [f"{own[0]['epsilon']:.2f}", f"{own[0]['privacy']['noise']:.2f}", accuracy(own)] for own in private
    ]
    trials.print_table(["ε", "Noise", "Accuracy, %"], [["no privacy", "", accuracy(plain)], *rows])


def robust(arguments: argparse.Namespace) -> None:
    base, merges = {"clients": 10, "partition": "dirichlet:1", "rounds": 25}, [{"merge": m} for m in MERGES]
    # A fault belongs to the fleet, which a comparison's plans share.
    fleets = {"none": {}} | {f.partition(":")[0]: {"faulty": 0.2, "fault": f} for f in FAULTS}
    columns = [
        over_seeds(arguments, f"robust/{name}", base | fleet, merges) for name, fleet in fleets.items()
    ]
    rows = [[f"`{merge}`", *map(accuracy, cells)] for merge, *cells in zip(MERGES, *columns, strict=True)]
    trials.print_table(["Merge", "No fault", *(f"`{fault}`" for fault in FAULTS)], rows)


def main() -> None:
    topics = {topic.__name__: topic for topic in (codecs, privacy, robust)}
    parser = trials.parser(__doc__, "parts")
    parser.add_argument("topic", choices=topics)
    arguments = parser.parse_args()
    topics[arguments.topic](arguments)


def accuracy(summaries: list) -> str:
    """The mean and standard deviation over the seeds."""
    if not all(summaries):
        return "diverged"
    scores = [100 * summary["accuracy"] for summary in summaries]
    return f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"


if __name__ == "__main__":
    main()

"""What codecs, privacy and robust merges cost and give, for an MLP on Fashion-MNIST over three seeds."""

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


def main() -> None:
    parser = trials.parser(__doc__, "parts")
    parser.add_argument("topic", choices=["codecs", "privacy", "robust"])
    arguments = parser.parse_args()

    def runs(base: dict, choice: dict) -> list:
        folder = arguments.out / arguments.topic / (trials.spelled(choice).replace(":", "-") or "plain")
        return trials.over_seeds(
            folder, arguments.engine, BASE | base | choice | {"eval_every": base["rounds"]}
        )

    rows = []
    if arguments.topic == "codecs":
        header, base = (
            ["Settings", "MB down", "MB up", "Less upload", "Accuracy, %"],
            {"clients": 20, "partition": "dirichlet:1", "rounds": 100},
        )
        dense = runs(base, {})[0]["bytes_up"]
        for choice in CODECS:
            found = runs(base, choice)
            down, up = found[0]["bytes_down"], found[0]["bytes_up"]
            rows.append(
                [
                    f"`{trials.spelled(choice)}`" if choice else "none",
                    f"{down / 1e6:.1f}",
                    f"{up / 1e6:.1f}",
                    f"{dense / up:.1f}x",
                    accuracy(found),
                ]
            )
    elif arguments.topic == "privacy":
        header, base = (
            ["ε", "Noise", "Accuracy, %"],
            {
                "clients": 1000,
                "per_round": 100,
                "rounds": 40,
                "local_steps": 6,
                "batch_size": 10,
            },
        )
        rows.append(["no privacy", "", accuracy(runs(base, {}))])
        for epsilon in (8, 1, 0.25):
            found = runs(base, {"epsilon": epsilon, "privacy_clip": 0.5})
            rows.append(
                [f"{found[0]['epsilon']:.2f}", f"{found[0]['privacy']['noise']:.2f}", accuracy(found)]
            )
    else:
        header, base = (
            ["Merge", "No fault", *(f"`{fault}`" for fault in FAULTS)],
            {"clients": 10, "partition": "dirichlet:1", "rounds": 25},
        )
        for merge in MERGES:
            faults = [{}, *({"faulty": 0.2, "fault": fault} for fault in FAULTS)]
            rows.append([f"`{merge}`", *(accuracy(runs(base, {"merge": merge} | fault)) for fault in faults)])
    trials.print_table(header, rows)


def accuracy(summaries: list) -> str:
    """The mean and standard deviation over the seeds."""
    if not all(summaries):
        return "diverged"
    scores = [100 * summary["accuracy"] for summary in summaries]
    return f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"


if __name__ == "__main__":
    main()

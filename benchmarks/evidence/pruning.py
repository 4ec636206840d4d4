"""Simulated time and bytes to a fixed accuracy for conv2 on Fashion-MNIST, on Raspberry Pis."""

import math

import trials

from covey.runs.log import read_events

BASE = {
    "data": "fashion-mnist",
    "model": "conv2",
    "clients": 10,
    "fleet": "raspberry-pi",
    "local_steps": 5,
    "batch_size": 20,
    "lr": 0.1,
    "rounds": 200,
    "eval_every": 20,
}
TARGET = 0.85


def main() -> None:
    arguments, rows = trials.parser(__doc__, "pruning").parse_args(), []

    def measure(name: str, **method: object) -> float:
        """Adds the method's row, and gives its final density."""
        summary = trials.trial(arguments.out / name, arguments.engine, **BASE, **method)
        events = list(read_events(arguments.out / name / "events.jsonl"))
        warm_up = min(event["start"] for event in events if event["event"] == "task" and event["round"])
        reached = [
            event for event in events if event["event"] == "evaluation" and event["accuracy"] >= TARGET
        ]
        end = reached[0] if reached else dict.fromkeys(("round", "time", "bytes_up", "bytes_down"), math.inf)
        densities = [event["values"]["overall"] for event in events if event.get("name") == "density"] or [
            1.0
        ]
        costs = (
            end["round"],
            end["time"],
            end["time"] - warm_up,
            (end["bytes_up"] + end["bytes_down"]) / 1e6,
        )
        ending = (
            [f"{summary['accuracy']:.2%}", f"{summary['simulated_seconds']:,.0f}"]
            if summary
            else ["diverged", ""]
        )
        rows.append([name, *(f"{cost:,.0f}" for cost in costs), f"{densities[-1]:.1%}", *ending])
        return densities[-1]

    density = measure("PruneFL", algorithm="prunefl")
    measure("Dense FedAvg", algorithm="fedavg")
    measure("SNIP", algorithm="static-prune", criterion="snip", density=density)
    measure("Iterative", algorithm="static-prune", criterion="iterative", density=density)
    header = [
        "Method",
        f"Rounds to {TARGET:.0%}",
        "Seconds",
        "Without initial pruning",
        "MB",
        "Final density",
    ]
    trials.print_table([*header, "Final accuracy", "Seconds in all"], rows)


if __name__ == "__main__":
    main()

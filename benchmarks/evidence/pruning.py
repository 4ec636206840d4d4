"""Simulated time and bytes to a fixed accuracy for conv2 on Fashion-MNIST, on Raspberry Pis."""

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
    "eval_every": 20,
}
TARGET = 0.85
ROUNDS, PRUNED_ROUNDS = 200, 360  # a pruned round is far shorter, so those runs still end sooner


def main() -> None:
    arguments, rows = trials.parser(__doc__, "pruning").parse_args(), []

    def measure(name: str, rounds: int = PRUNED_ROUNDS, **method: object) -> float:
        """Adds the method's row, and gives its density at the dense run's last round."""
        trials.trial(arguments.out / name, arguments.engine, rounds=rounds, **BASE, **method)
        events = list(read_events(arguments.out / name / "events.jsonl"))
        warm_up = min(event["start"] for event in events if event["event"] == "task" and event["round"])
        scores = {event["round"]: event for event in events if event["event"] == "evaluation"}
        densities = {e["step"]: e["values"]["overall"] for e in events if e.get("name") == "density"}
        costs = ["never"] * 4
        if end := next((score for score in scores.values() if score["accuracy"] >= TARGET), None):
            traffic = (end["bytes_up"] + end["bytes_down"]) / 1e9
            costs = [f"{cost:,.0f}" for cost in (end["round"], end["time"], end["time"] - warm_up, traffic)]
        endings = [
            f"{scores[r]['accuracy']:.2%}, {scores[r]['time']:,.0f} s" if r in scores else ""
            for r in (ROUNDS, PRUNED_ROUNDS)
        ]
        rows.append([name, f"{densities.get(ROUNDS, 1):.1%}", *costs, *endings])
        return densities.get(ROUNDS, 1)

    measure("Dense FedAvg", ROUNDS, algorithm="fedavg")
    density = measure("PruneFL", algorithm="prunefl")
    measure("SNIP", algorithm="static-prune", criterion="snip", density=density)
    measure("Iterative", algorithm="static-prune", criterion="iterative", density=density)
    costs = [f"Rounds to {TARGET:.0%}", "Seconds", "Without initial pruning", "GB"]
    trials.print_table(["Method", "Density", *costs, f"Round {ROUNDS}", f"Round {PRUNED_ROUNDS}"], rows)


if __name__ == "__main__":
    main()

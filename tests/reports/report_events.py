"""Small event logs for the report's tests."""


def start(**fields):
    return {
        "event": "start",
        "format": 1,
        "clock": "simulated",
        "algorithm": "fedavg",
        "model": "lenet",
        "parameters": 44426,
        "clients": 2,
        "names": ["north", "south"],
        "examples": [4, 10],
        "classes": ["cat", "dog"],
        "label_counts": [[1, 3], [10, 0]],
    } | fields


def task(client=0, start=0.0, **fields):
    return {
        "event": "task",
        "client": client,
        "name": f"client_{client}",
        "round": 1,
        "status": "accepted",
        "start": start,
        "download": 1.0,
        "compute": 2.0,
        "upload": 3.0,
        "waiting": 3.5,
        "server": 0.5,
    } | fields


def round_end(number, **fields):
    measured = {"train_loss": 1.5, "train_accuracy": 0.4, "wall_seconds": 0.25}
    return {"event": "round"} | _progress(number) | measured | fields


def evaluation(number, **fields):
    return {"event": "evaluation"} | _progress(number) | {"loss": 0.9, "accuracy": 0.5} | fields


def _progress(number):
    return {"round": number, "time": 10.0 * number, "bytes_up": 1e6 * number, "bytes_down": 2e6 * number}

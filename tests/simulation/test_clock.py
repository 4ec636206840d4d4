import numpy as np
import pytest
import torch
from small import BLOBS, blobs, tiny

PHASES = ("download", "compute", "upload", "waiting", "server")
HEADER = "gflops,download_megabytes_per_s,upload_megabytes_per_s,latency_s\n"


def test_times_follow_from_operations_and_bytes(run, tmp_path):
    (tmp_path / "fleet.csv").write_text(HEADER + "0.001,0.002,0.001,0.5\n0.004,0.002,0.001,0.5\n")
    data = {"data": [blobs(50), blobs(30)], "test": blobs()}
    result = run(model=tiny, fleet=tmp_path / "fleet.csv", local_epochs=2, rounds=3, **data)
    tasks = result.events("task")
    for task in tasks:
        examples, rate = ((50, 1e6), (30, 4e6))[task["client"]]
        assert task["compute"] == pytest.approx(6 * (6 * 8 + 8 * 3) * 2 * examples / rate)
        assert task["download"] == pytest.approx(0.5 + task["bytes_down"] / 2000)
        assert task["upload"] == pytest.approx(0.5 + task["bytes_up"] / 1000)
        assert (task["waiting"] == 0) == (task["client"] == 0)
        end = result.events("round")[task["round"] - 1]["time"]
        assert task["start"] + sum(task[phase] for phase in PHASES) == pytest.approx(end)
        assert 4 * 83 < task["bytes_up"] < 4 * 83 + 200
    assert len(tasks) == 6


ROUGH = {"fleet": "edge", "jitter": 0.5, "failure": 0.2, "availability": 0.7, "clients": 20, "per_round": 8}


@pytest.mark.parametrize(
    "plan",
    [{}, {"deadline": 0.11}, {"over_select": 0.5}, {"algorithm": "fedbuff", "buffer": 3, "deadline": 0.15}],
)
def test_on_a_rough_fleet_the_log_accounts_for_every_task_and_byte(run, plan):
    result = run(model=tiny, rounds=8, lr=0.3, **ROUGH, **plan, **BLOBS)
    tasks, summary = result.events("task"), result.summary
    assert sorted(task["task"] for task in tasks) == list(range(len(tasks)))
    for direction in ("bytes_up", "bytes_down"):
        assert sum(task[direction] for task in tasks) == summary[direction]
    assert min(task[phase] for task in tasks for phase in PHASES) >= 0
    assert (
        max(t["start"] + sum(t[phase] for phase in PHASES) for t in tasks)
        <= summary["simulated_seconds"] + 1e-9
    )
    assert summary["tasks"]["lost"] > 0
    assert ("late" in summary["tasks"]) == bool(plan)
    assert result.accuracy > 0.85


def test_the_server_waits_until_somebody_is_online(run):
    result = run(model=tiny, clients=2, availability=0.05, rounds=2, seed=1, **BLOBS)
    assert result.summary["rounds"] == 2
    assert result.summary["simulated_seconds"] > 60


@pytest.mark.parametrize("algorithm", ["fedavg", "fedasync"])
def test_a_fleet_that_takes_no_time_still_advances(run, tmp_path, algorithm):
    (tmp_path / "fleet.csv").write_text(HEADER + "inf,inf,inf,0\n")
    result = run(model=tiny, algorithm=algorithm, fleet=tmp_path / "fleet.csv", server_gflops="inf", **BLOBS)
    assert (result.summary["rounds"], result.summary["simulated_seconds"]) == (20, 0)
    assert len({task["client"] for task in result.events("task")}) == 10


def test_stopping_on_simulated_time(run):
    summary = run(model=tiny, max_seconds=1.0, **BLOBS).summary
    assert summary["stopped_by"] == "max_seconds"
    assert summary["rounds"] > 20
    assert 0.97 < summary["simulated_seconds"] <= 1


@pytest.mark.parametrize("window", [1, 3])
def test_stopping_on_accuracy(run, window):
    result = run(model=tiny, target_accuracy=0.9, target_window=window, **BLOBS)
    *earlier, last = np.convolve([e["accuracy"] for e in result.history], np.ones(window) / window, "valid")
    assert max(earlier) < 0.9 <= last
    assert result.summary["stopped_by"] == "target_accuracy"


def test_batches_and_rates_are_logged(run):
    result = run(model=tiny, clients=2, rounds=3, milestones=[2], batch_size=50, log_batches=True, **BLOBS)
    for task in result.events("task"):
        assert task["lr"] == pytest.approx(0.005 if task["round"] == 3 else 0.05)
        for metric in ("loss", "accuracy"):
            assert np.average(task[f"batch_{metric}"], weights=[50, 50, 20]) == pytest.approx(task[metric])


def test_held_out_scores_are_means_over_examples(run, tmp_path):
    held_out = [blobs(3, seed=1), blobs(40, seed=2)]
    for client, (x, y) in enumerate(held_out):
        (folder := tmp_path / "data" / f"site{client}").mkdir(parents=True)
        np.savez(folder / "train.npz", x=BLOBS["data"][0][:30], y=BLOBS["data"][1][:30])
        np.savez(folder / "test.npz", x=x, y=y)
    result = run(model=tiny, data=tmp_path / "data", rounds=2)
    x, y = (torch.tensor(np.concatenate(part)) for part in zip(*held_out, strict=True))
    loss = torch.nn.functional.cross_entropy(result.model(x), y).item()
    assert result.summary["held_out_loss"] == result.summary["loss"] == pytest.approx(loss)

import numpy as np
import pytest
from small import BLOBS, PICTURES, weights
from toy import Federation, quadratic_client

from covey import InputError, Local, Plan
from covey.parts import Krum, Median, NormBound, Rounds, TrimmedMean

POINTS = np.random.default_rng(0).normal(size=(10, 6))
POINTS[[2, 7]] *= 100


def one_step(merge, points=POINTS, **options):
    """At rate 1, each client's change is its optimum."""
    clients = [quadratic_client(1, point, examples=1 + number) for number, point in enumerate(points)]
    return Federation(Plan(Rounds(len(points)), Local(lr=1), merge=merge), clients, **options).run(1).w


def krum_order(points, faulty):
    distances = [sorted(np.sum((a - b) ** 2) for b in points)[1:] for a in points]
    return np.argsort([sum(row[: len(points) - faulty - 2]) for row in distances])


def shortened(bound):
    return (POINTS * np.minimum(1, bound / np.linalg.norm(POINTS, axis=1))[:, None]).mean(0)


@pytest.mark.parametrize(
    ("merge", "expected"),
    [
        (Median(), np.median(POINTS, 0)),
        (TrimmedMean(0.2), np.sort(POINTS, 0)[2:8].mean(0)),
        (Krum(0.2), POINTS[krum_order(POINTS, 2)[0]]),
        (Krum(0.2, multi=True), np.delete(POINTS, [2, 7], 0).mean(0)),
        (NormBound(1.5), shortened(1.5)),
        (NormBound(), shortened(np.median(np.linalg.norm(POINTS, axis=1)))),
    ],
)
def test_each_merge_is_its_formula_in_any_order_of_arrival(merge, expected):
    found = one_step(merge)
    np.testing.assert_allclose(found, expected)
    assert found.tobytes() == one_step(merge, seconds=list(range(10, 0, -1))).tobytes()


def test_a_weight_is_judged_by_those_who_held_it():
    replies = [{"w": np.array(row)} for row in ([1, np.nan, np.nan], [2, 8, np.nan], [9, np.nan, np.nan])]
    assert Median().combine(replies)["w"].tolist() == [2, 8, 0]
    assert NormBound(100).combine(replies)["w"].tolist() == [4, 8, 0]


@pytest.mark.parametrize("fault", ["scaled:-10", "random:5"])
def test_faulty_clients_ruin_the_mean_and_not_the_robust_merges(run, fault):
    settings = {"model": "mlp", "rounds": 8, "faulty": 0.2, "fault": fault, "lr": 0.1, **BLOBS}
    assert run(**settings).summary["loss"] > 1
    for merge in ("median", "trimmed-mean", "krum", "norm-bound"):
        assert run(merge=merge, **settings).accuracy > 0.9


def test_flipped_labels_reach_just_the_faulty_share(run):
    tasks = run(
        model="mlp", rounds=6, lr=0.2, faulty=0.2, fault="flip-labels", merge="median", **BLOBS
    ).events("task")
    assert sum(task["accuracy"] < 0.7 for task in tasks if task["round"] == 6) == 2


def test_running_statistics_stay_positive_and_move(run):
    model = weights(run(model="cnn", norm="batch", clients=5, rounds=2, merge="krum", faulty=0.2, **PICTURES))
    variances = [values for name, values in model.items() if name.endswith("running_var")]
    assert variances
    assert all((values > 0).all() and (values != 1).all() for values in variances)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "fedasync", "merge": "median"}, "Median cannot be combined with steps of 1"),
        ({"merge": "trimmed-mean:0.05"}, "to 20 or more"),
        ({"faulty": 0.05}, "less than one"),
        ({"fault": "random"}, "fault needs faulty"),
    ],
)
def test_refusals(run, settings, message):
    with pytest.raises(InputError, match=message):
        run(**BLOBS, **settings)


@pytest.mark.parametrize("plan", [{}, {"schedule": "poisson"}, {"buffer": 5}])
def test_a_step_never_has_too_few_clients_for_its_merge(run, plan):
    faults = {"faulty": 0.2, "fault": "scaled:-100", "failure": 0.2, "fleet": "edge"}
    result = run(model="mlp", clients=5, rounds=8, lr=0.1, merge="trimmed-mean", **faults, **plan, **BLOBS)
    assert result.summary["tasks"]["lost"] > 3
    assert result.accuracy > 0.9

import pickle

import numpy as np
import pytest

from covey.data import federate, from_objects
from covey.errors import InputError

ROWS = np.arange(2000)
NUMBERED = from_objects((ROWS.astype(np.float32), ROWS % 5))


def pooled(partition, clients=1_000_000, dataset=NUMBERED, seed=0, **options):
    return federate(dataset, clients=clients, partition=partition, seed=seed, **options)


def rows_of(examples):
    return examples.take()[0].ravel().astype(int).tolist()


@pytest.mark.parametrize("partition", ["pool:30", "pool:30:0.3"])
def test_a_client_depends_on_the_seed_and_its_number_alone(partition):
    data = pooled(partition)
    own = rows_of(data.train(999))

    assert (data.clients, data.partition, set(data.sizes[::1000])) == (1_000_000, partition, {30})
    assert len(set(own)) == 30
    assert own == rows_of(pooled(partition, clients=1000).train(999))
    assert own != rows_of(data.train(999_999))
    assert own != rows_of(pooled(partition, seed=1).train(999))
    assert np.array_equal(data.label_counts(1000)[999], np.bincount(np.array(own) % 5, minlength=5))
    assert len(pickle.dumps(data.training)) < 60_000


def test_clients_draw_evenly_from_all_but_the_test_set():
    data = pooled("pool:80")
    drawn = np.bincount(
        [row for client in range(2000) for row in rows_of(data.train(client))], minlength=2000
    )
    assert set(np.flatnonzero(drawn == 0)) == set(rows_of(data.test))
    assert drawn[drawn > 0].var() == pytest.approx(2000 * 0.05 * 0.95, rel=0.15)


@pytest.mark.parametrize("alpha", [1e-300, 0.1, 5.0])
def test_class_shares_have_the_dirichlet_multinomial_variance(alpha):
    shares = pooled(f"pool:40:{alpha}").label_counts(1500) / 40
    assert shares.mean(0) == pytest.approx([0.2] * 5, abs=0.04)
    assert shares.var() == pytest.approx(0.16 * (40 + 5 * alpha) / (40 * (1 + 5 * alpha)), rel=0.06)


def test_a_client_that_needs_more_of_a_class_than_there_is_repeats_it_evenly():
    counts = np.unique(rows_of(pooled("pool:900:1e-9").train(3)), return_counts=True)[1]
    assert (counts.sum(), counts.min(), counts.max()) == (900, 2, 3)


def test_nobody_trains_on_held_out_data_and_it_has_the_clients_own_classes():
    data = pooled("pool:50:1e-9", clients=300, holdout=0.2)
    trained, held = ({r for c in range(300) for r in rows_of(of(c))} for of in (data.train, data.held_out))
    assert (set(data.sizes), set(data.held_out_sizes)) == ({40}, {10})
    assert len(held) > 300
    assert not trained & held
    assert all(set(data.train(c).targets) == set(data.held_out(c).targets) for c in range(300))


def test_the_fingerprint_follows_the_draws():
    tested = from_objects((ROWS / 1, ROWS % 5), (ROWS[:5] / 1, ROWS[:5]))
    variants = [
        ("pool:9", 50, 0),
        ("pool:8", 50, 0),
        ("pool:9:1", 50, 0),
        ("pool:9:2", 50, 0),
        ("pool:9", 50, 1),
    ]
    assert len({pooled(spec, count, tested, seed).fingerprint() for spec, count, seed in variants}) == 5


@pytest.mark.parametrize(
    ("partition", "options", "message"),
    [
        *((spec, {}, "K must be a whole number") for spec in ("pool", "pool:0", "pool:5:", "pool:5:1:2")),
        ("pool:1601", {}, "more examples than the 1,600"),
        ("pool:5", {"clients": 10**12}, "100,000,000 at most"),
        ("pool:5:1", {"dataset": from_objects((ROWS, ROWS / 7))}, "for regression"),
        ("pool:2:1", {"dataset": from_objects(([1, 2, 3], [0, 0, 1])), "holdout": 0.5}, "only one example"),
    ],
)
def test_mistakes_are_named(partition, options, message):
    with pytest.raises(InputError, match=message):
        pooled(partition, **options)


@pytest.mark.heavy
def test_a_million_clients_learn_and_resume(run):
    import covey

    settings = {"clients": 1_000_000, "partition": "pool:20:1", "per_round": 20, "model": "mlp", "lr": 0.1}
    whole, stopped = run(rounds=12, **settings), run(rounds=5, **settings)
    covey.resume(stopped.path, rounds=12, progress=False)

    assert whole.summary["accuracy"] > 0.3
    assert (stopped.path / "model.safetensors").read_bytes() == (
        whole.path / "model.safetensors"
    ).read_bytes()
    assert sum(file.stat().st_size for file in whole.path.glob("checkpoint*")) < 4e6

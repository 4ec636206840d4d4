import pickle

import numpy as np
import pytest

from covey.data import federate, load, sharding
from covey.errors import InputError, RunError


def sent(value):
    return pickle.loads(pickle.dumps(value))


def write_sites(root, own_tests=(), server_test=False):
    """Sites that differ in size, type and classes. The third is empty."""
    random = np.random.default_rng(0)

    def save(path, count, dtype, classes):
        np.savez(path, x=random.normal(size=(count, 500)).astype(dtype), y=random.choice(classes, count))

    sites = {"s1": (40, "f4", ["cat", "dog"]), "s2": (25, "f8", ["dog", "eel"]), "s10": (31, "f4", ["ant"])}
    (root / "s3").mkdir()
    for name, (count, dtype, classes) in sites.items():
        (root / name).mkdir()
        save(root / name / "train.npz", count, dtype, classes)
        if name in own_tests:
            save(root / name / "test.npz", 6, dtype, classes)
    if server_test:
        save(root / "test.npz", 9, "f4", ["cat", "fox"])
    return str(root)


def gathered(source):
    shards = [sharding.read_shard(f, client) for client, f in enumerate(sharding.client_folders(source))]
    fetches = []

    def fetch(wanted):
        fetches.append(wanted)
        return sent(shards[wanted.client].rows(sent(wanted)))

    return sharding.gather(source, [sent(shard.outline) for shard in shards], fetch), shards, fetches


def assert_same(first, second):
    for ours, theirs in zip(first.take(), second.take(), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("layout", "division"),
    [
        ({}, {}),
        ({"server_test": True}, {}),
        ({"own_tests": ["s2"]}, {"holdout": 0.2}),
        ({"own_tests": ["s1", "s2"]}, {"partition": "iid"}),
        ({"server_test": True}, {"clients": 2}),
    ],
)
def test_shards_give_the_data_that_one_process_loads(tmp_path, layout, division):
    source = write_sites(tmp_path, **layout)
    division = {"clients": None, "partition": None, "seed": 3} | division
    dataset, shards, _ = gathered(source)
    whole, data = federate(load(source), **division), sharding.with_local_test(federate(dataset, **division))

    assert (data.fingerprint(), data.classes, data.notices) == (
        whole.fingerprint(),
        whole.classes,
        whole.notices,
    )
    assert data.channel_statistics() == whole.channel_statistics()
    if whole.test:
        assert_same(sent(data).test, whole.test)
    for client in range(data.clients):
        own = sent(sharding.only(data, client)).opened(shards[client])
        assert_same(own.train(client), whole.train(client))
        assert_same(own.held_out(client), whole.held_out(client))
        assert own.sizes.sum() == whole.sizes[client]


def test_no_input_leaves_a_shard_unasked(tmp_path):
    dataset, shards, fetches = gathered(write_sites(tmp_path, own_tests=["s2"], server_test=True))
    data = sharding.with_local_test(federate(dataset, clients=None, partition=None, seed=0, holdout=0.2))
    data.fingerprint()
    crossing = [shards[0].outline, sharding.only(data, 0)]

    assert not fetches
    assert len(pickle.dumps(crossing)) < 4000  # two of its 40 examples
    with pytest.raises(RunError, match="client 1 are held by another process"):
        sent(data).train(1).take()


def test_a_client_is_cut_out_of_data_that_has_no_folders():
    assert sharding.client_folders(None) == sharding.client_folders("mnist") == []
    data = federate(load(None), clients=20, partition="dirichlet:0.5", seed=0, holdout=0.1)
    message = pickle.dumps(sharding.only(data, 7))
    own = pickle.loads(message).opened()

    assert_same(own.train(7), data.train(7))
    assert_same(own.held_out(7), data.held_out(7))
    assert len(message) < 1.1 * 784 * (data.sizes[7] + data.held_out_sizes[7])


def test_each_end_names_a_bad_file(tmp_path):
    source = write_sites(tmp_path)
    np.savez(tmp_path / "s2/train.npz", x=np.ones((3, 7)), y=["cat"] * 3)
    with pytest.raises(InputError, match=r"shape \(7,\) in .*s2"):
        gathered(source)
    np.savez(tmp_path / "s2/train.npz", x=[[1.0], [np.nan]], y=["cat"] * 2)
    with pytest.raises(InputError, match=r"s2.*NaN or infinity in row 1"):
        sharding.read_shard(tmp_path / "s2", 1)

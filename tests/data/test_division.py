import pickle

import numpy as np
import pytest
from data.writers import images, write_npz

from covey.data import federate, from_objects, load
from covey.errors import InputError


def pair(start, stop):
    return np.arange(start, stop, dtype=np.float32), np.arange(start, stop) % 2


def split(dataset, clients=None, partition=None, seed=0, **options):
    return federate(dataset, clients=clients, partition=partition, seed=seed, **options)


def values(*examples):
    return sorted(int(value) for some in examples for value in some.take()[0].ravel())


def all_training(data):
    return values(*(data.train(client) for client in range(data.clients)))


@pytest.fixture
def sites(tmp_path):
    """Two clients, of which only the first brings held-out data."""
    for name, (x, y) in {"a/train": pair(0, 10), "a/test": pair(100, 103), "b/train": pair(10, 30)}.items():
        write_npz(tmp_path / f"{name}.npz", x=x, y=y)
    return load(str(tmp_path))


def test_defaults_are_ten_iid_clients_and_nothing_held_out():
    data = split(from_objects(pair(0, 50), pair(50, 60)))
    assert (data.clients, data.partition, data.name(3), data.notices) == (10, "iid", "client_3", ())
    assert (data.outputs, data.input_shape, data.classes) == (2, (1,), ("0", "1"))
    assert data.held_out_sizes.tolist() == [0] * 10
    assert (len(data.held_out(9)), values(data.test)) == (0, list(range(50, 60)))


def test_a_missing_test_set_is_a_fifth_whatever_the_partition():
    dataset = from_objects(pair(0, 100))
    data = split(dataset, 4)
    assert len(data.test) == 20
    assert sorted(all_training(data) + values(data.test)) == list(range(100))
    assert "20 examples (20%)" in data.notices[0]
    assert values(split(dataset, 7, "shards:2").test) == values(data.test)


def test_the_test_split_empties_no_client():
    data = split(from_objects([pair(0, 4), pair(4, 5), pair(5, 5), pair(5, 25)]))
    assert data.sizes.tolist() == [4, 1, 0, 16]
    assert "1 of 4 clients has no examples" in data.notices[-1]


@pytest.mark.parametrize(("share", "expected"), [(0.29, [0, 1, 29]), (0.999, [0, 1, 99]), (1e-6, [0, 1, 1])])
def test_holdout_leaves_every_client_something_to_train_on(share, expected):
    data = split(from_objects([pair(0, 1), pair(1, 3), pair(3, 103)]), holdout=share)
    assert data.held_out_sizes.tolist() == expected
    assert values(data.train(2), data.held_out(2)) == list(range(3, 103))
    assert data.test is None


@pytest.mark.parametrize("share", [-0.1, 1.0, 20, float("nan")])
def test_holdout_must_be_a_share(share):
    with pytest.raises(InputError, match="holdout must be"):
        split(from_objects(pair(0, 50)), holdout=share)


def test_too_little_to_evaluate_on():
    with pytest.raises(InputError, match="too few to spare"):
        split(from_objects(pair(0, 4)), 2)
    with pytest.raises(InputError, match="nothing to evaluate on"):
        split(from_objects(pair(0, 4)), 4, holdout=0.5)


def test_own_held_out_data_replaces_the_test_split(sites):
    data = split(sites)
    assert (data.partition, data.test, data.notices) == ("natural", None, ())
    assert (data.sizes.tolist(), values(data.held_out(0))) == ([10, 20], [100, 101, 102])


def test_holdout_is_taken_only_from_clients_without_their_own(sites):
    data = split(sites, holdout=0.25)
    assert (data.sizes.tolist(), values(data.held_out(0))) == ([10, 15], [100, 101, 102])
    assert values(data.train(1), data.held_out(1)) == list(range(10, 30))


def test_another_partition_pools_natural_clients(sites):
    data = split(sites, partition="iid")
    assert (data.sizes.tolist(), data.name(0), values(data.test)) == ([15, 15], "client_0", [100, 101, 102])
    assert "pooled" in data.notices[0]


def test_fewer_clients_merge_neighbours_and_more_are_refused(sites):
    data = split(sites, 1)
    assert (data.name(0), all_training(data), len(data.held_out(0))) == ("a..b", list(range(30)), 3)
    assert "merged" in data.notices[0]
    with pytest.raises(InputError, match="gives 2 clients, not 3"):
        split(sites, 3)


def test_a_column_names_the_clients(tmp_path):
    x, y = pair(0, 30)
    columns = {"site": np.tile(["s10", "s2", "s2"], 10), "ward": y * 7, "gap": np.where(x == 4, np.nan, 1)}
    dataset = load(write_npz(tmp_path / "all.npz", x=x, y=y, **columns))
    data = split(dataset, partition="column:site")
    assert [data.name(0), data.name(1)] == ["s2", "s10"]
    assert {value % 3 for value in values(data.train(1))} == {0}
    assert sorted(all_training(data) + values(data.test)) == list(range(30))
    assert split(dataset, partition="column:ward").name(1) == "ward_7"
    with pytest.raises(InputError, match="Did you mean 'site'"):
        split(dataset, partition="column:Site")
    with pytest.raises(InputError, match="no value in row 4"):
        split(dataset, partition="column:gap")


def test_label_counts():
    data = split(from_objects([(np.ones(3), [0, 2, 2]), (np.ones(2), [1, 1])], pair(0, 2)))
    assert data.label_counts(5).tolist() == [[1, 0, 2], [0, 2, 0]]
    assert data.label_counts(1).shape == (1, 3)
    regression = split(from_objects((np.ones(20), np.full((20, 3), 0.5))))
    assert (regression.label_counts(5), regression.outputs) == (None, 3)


def test_channel_statistics_cover_only_the_scaled_training_inputs():
    x = images(400, 3, 32, 32) // np.array([1, 2, 4], np.uint8)[:, None, None]
    data = split(from_objects((x, np.arange(400) % 2)), 1)
    trained = data.train(0).take()[0] / 255
    mean, deviation = data.channel_statistics()
    assert mean == pytest.approx(trained.mean(axis=(0, 2, 3)), rel=1e-9)
    assert deviation == pytest.approx(trained.std(axis=(0, 2, 3)), rel=1e-9)


def test_channel_statistics_survive_a_large_mean_and_a_constant():
    train = np.array([[1e9 - 2, 0.1], [1e9 + 2, 0.1]] * 5), np.arange(10) % 2
    assert split(from_objects(train, train)).channel_statistics() == ((1e9, 0.1), (2.0, 1.0))


def test_the_fingerprint_follows_every_array():
    def data(seed=0, holdout=0.0, changed=None):
        arrays = [*pair(0, 40), *pair(40, 50)]
        if changed is not None:
            arrays[changed][0] = 1
        return split(from_objects(arrays[:2], arrays[2:]), 4, seed=seed, holdout=holdout)

    variants = [data(), data(seed=1), data(holdout=0.2), *(data(changed=index) for index in range(4))]
    assert len({variant.fingerprint() for variant in variants}) == 7
    assert pickle.loads(pickle.dumps(data())).fingerprint() == variants[0].fingerprint()


def test_a_client_costs_a_few_bytes():
    dataset = from_objects(pair(0, 50_000), pair(0, 10))
    few, many = (len(pickle.dumps(split(dataset, clients))) for clients in (10, 50_000))
    assert (many - few) / 50_000 < 40

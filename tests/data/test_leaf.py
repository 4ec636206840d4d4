import json

import numpy as np
import pytest

from covey.data import load
from covey.errors import InputError


def write(path, **users):
    path.parent.mkdir(exist_ok=True)
    data = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
    path.write_text(json.dumps({"users": list(users), "user_data": data}))
    return str(path)


def test_users_are_clients_across_files(tmp_path):
    x = np.random.default_rng(0).random((4, 784)).tolist()
    write(tmp_path / "train/all_data_0.json", f10=(x[:1], [2]))
    write(tmp_path / "train/all_data_1.json", f2=(x[1:3], [0, 1]))
    write(tmp_path / "test/all_data_0.json", f10=(x[3:], [1]), f2=([], []))
    dataset = load(str(tmp_path))
    assert dataset.natural.names.tolist() == ["f2", "f10"]
    assert dataset.natural.held_out.groups.sizes.tolist() == [0, 1]
    assert (dataset.train.y.tolist(), dataset.test.y.tolist()) == ([0, 1, 2], [1])
    np.testing.assert_allclose(dataset.test.x, np.reshape(x[3], (1, 1, 28, 28)), 1e-6)


def test_shakespeares_characters_become_codes(tmp_path):
    dataset = load(write(tmp_path / "plays.json", hamlet=(["To b", "o be", " be "], ["e", " ", "O"])))
    assert "".join(map(chr, dataset.train.x[1])) == "o be"
    assert [dataset.classes[y] for y in dataset.train.y] == ["e", "space", "O"]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[1, 2], [3]], r"\(user u\) differ in length"),
        (["a.jpg", "bc.jpg"], "not numbers"),
        ([[1]], "1 inputs"),
    ],
)
def test_bad_users_are_named(tmp_path, x, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path / "a.json", u=(x, [0, 1])))


@pytest.mark.parametrize(("text", "message"), [("[1]", "not in LEAF's format"), ("{", "as LEAF's JSON")])
def test_other_json_is_refused(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=message):
        load(str(tmp_path / "a.json"))

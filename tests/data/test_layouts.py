import subprocess
import sys

import numpy as np
import pytest
from data.writers import images, write_files, write_npz

from covey.data import load
from covey.errors import InputError

X, Y = images(6, 5, 4), np.arange(6) % 3


def test_the_sample_is_balanced():
    dataset = load(None)
    assert (dataset.train.x.shape, dataset.train.x.dtype) == ((6000, 1, 28, 28), np.uint8)
    assert np.bincount(dataset.train.y).tolist() == [600] * 10
    assert np.bincount(dataset.test.y).tolist() == [100] * 10
    assert dataset.classes[dataset.train.y[0]] == "Ankle boot"


def test_loading_the_sample_imports_no_slow_library():
    code = "import sys, covey.data; covey.data.load('sample'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "pyarrow", "PIL", "pooch", "h5py", "rich"} & set(modules.split())


def test_npz_columns_and_label(tmp_path):
    extras = {"age": np.arange(6.5, 12), "short": [1], "wide": np.ones((6, 2)), "notes": np.array([{}] * 6)}
    path = write_npz(tmp_path / "data.npz", x=X, y=Y, **extras)
    assert list(load(path).columns) == ["age"]
    by_age = load(path, label="age")
    assert (by_age.classes, by_age.train.y[0, 0], list(by_age.columns)) == (None, 6.5, ["y"])


def test_train_and_test_files(tmp_path):
    write_npz(tmp_path / "train.npz", x=X[:4], y=Y[:4])
    write_npz(tmp_path / "Test.npz", x=X[4:], y=Y[4:])
    write_npz(tmp_path / "site/train.npz", x=X, y=Y)
    dataset = load(str(tmp_path))
    assert np.array_equal(dataset.test.x[:, 0], X[4:])
    assert (len(dataset.train), dataset.natural) == (4, None)
    assert "site were not read" in dataset.notices[0]


def test_one_folder_per_client(tmp_path):
    files = {"client_10/train": 1, "client_2/train": 2, "client_2/test": 3, "all/train": 4, "test": 5}
    for name, count in (files | {".cache/train": 6}).items():
        write_npz(tmp_path / f"{name}.npz", x=X[:count], y=Y[:count])
    write_npz(tmp_path / "client_3/train.npz", x=[], y=[])
    write_files(tmp_path / "client_2", {"._train.npz": b"junk", "notes.txt": b""})
    write_files(tmp_path / "client_11", {".DS_Store": b"junk"})
    dataset = load(str(tmp_path))
    assert dataset.natural.names.tolist() == ["client_2", "client_3", "client_10", "client_11"]
    assert dataset.natural.rows.sizes.tolist() == [2, 0, 1, 0]
    assert dataset.natural.held_out.groups.sizes.tolist() == [3, 0, 0, 0]
    assert len(dataset.test) == 5


@pytest.mark.parametrize(
    ("good", "other", "message"),
    [
        ([], [], "no training data in .*: it is empty"),
        (["test.npz"], [], "it holds test.npz"),
        (["a/train.npz", "b/test.npz"], [], "client folder .*b has no train.npz"),
        (["train.npz"], ["train.parquet"], "should hold 1 train file, but"),
        (["train-00000-of-00002.npz"], [], "should hold 2 train files"),
        (["train.npz"], ["test.xls"], r"test\.xls\. Save it as test\.csv"),
        (["train.npz"], ["test.csv"], r"test\.csv has a header and no rows"),
        (["train.npz"], ["test.npz"], r"Cannot read .*test\.npz as an \.npz file"),
    ],
)
def test_bad_folders(tmp_path, good, other, message):
    for name in good:
        write_npz(tmp_path / name, x=X, y=Y)
    with pytest.raises(InputError, match=message):
        load(write_files(tmp_path, dict.fromkeys(other, b"junk")))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": X, "y": Y}, "no array 'x'; it has images, y"),
        ({"x": X, "labels": Y}, "no array 'y'.*--label"),
        ({"x": X, "y": Y.astype(object)}, "'y' in .*bad.npz holds pickled"),
        ({"x": X, "y": Y[:2]}, "bad.npz has 6 inputs but 2 targets"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        load(write_npz(tmp_path / "bad.npz", **arrays))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("cifar-10", "Did you mean 'cifar10'"),
        ("", "Unknown data set"),
        ("missing.npz", "no file or folder .*missing.npz"),
        ("some/folder", "no file or folder"),
        ("table.ods", "give a .csv"),
    ],
)
def test_bad_sources(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(write_files(tmp_path, {"table.ods": b"a,b"}))
    with pytest.raises(InputError, match=message):
        load(source)

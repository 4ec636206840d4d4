import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.writers import images
from PIL import Image

from covey.data import load
from covey.errors import InputError

COLOUR, GREY = images(3, 6, 5, 3), images(3, 6, 5)


def png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return stream.getvalue()


def write(path, pictures=COLOUR, names=None, **columns):
    cells = [{"bytes": png(cell) if isinstance(cell, np.ndarray) else cell, "path": "a"} for cell in pictures]
    table = pa.table({"img": cells, **columns})
    if names:
        features = {"img": {"_type": "Image"}, next(iter(columns)): {"names": names, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, path)
    return str(path)


def test_images_class_names_and_columns(tmp_path):
    site = pa.array(["a", "b", "a"]).dictionary_encode()
    path = write(tmp_path / "a.parquet", names=["dog", "cat", "eel"], animal=[1, 0, 1], site=site)
    dataset = load(path)
    assert np.array_equal(dataset.train.x, COLOUR.transpose(0, 3, 1, 2))
    assert (dataset.classes, dataset.train.y.tolist()) == (("dog", "cat", "eel"), [1, 0, 1])
    assert dataset.columns["site"].tolist() == ["a", "b", "a"]
    assert load(path, label="site").classes == ("a", "b")


def test_grey_stays_grey_unless_an_image_has_colour(tmp_path):
    assert np.array_equal(load(write(tmp_path / "a.parquet", GREY, label=[0, 1, 0])).train.x, GREY[:, None])
    mixed = load(write(tmp_path / "b.parquet", [GREY[0], COLOUR[1], GREY[2]], label=[0, 1, 0])).train.x
    assert np.array_equal(mixed, [[GREY[0]] * 3, COLOUR[1].transpose(2, 0, 1), [GREY[2]] * 3])


def test_shards_that_number_classes_differently_agree_by_name(tmp_path):
    write(tmp_path / "train-00000-of-00002.parquet", names=["dog", "cat"], label=[0, 0, 1])
    write(tmp_path / "train-00001-of-00002.parquet", names=["cat", "dog"], label=[0, 0, 1])
    dataset = load(str(tmp_path))
    assert [dataset.classes[label] for label in dataset.train.y] == ["dog", "dog", "cat", "cat", "cat", "dog"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": [0, None, 1]}, "no 'label' in row 1"),
        ({"label": [0, 2, 1], "names": ["a", "b"]}, "label 2 in row 1, but there are only 2"),
        ({"kind": [0, 1, 1], "age": [1, 2, 3]}, "--label one of kind, age"),
        ({}, "no column of labels"),
        ({"label": [0, 1], "pictures": [GREY[0], b"junk"]}, "row 1 of .*bad.parquet as an image"),
        ({"label": [0, 1], "pictures": [GREY[0], None]}, "no image bytes in row 1"),
        ({"label": [0, 1], "pictures": [GREY[0], GREY[0, :4]]}, "row 1 .* Resize"),
    ],
)
def test_bad_content(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path / "bad.parquet", **options))


def test_bad_files(tmp_path):
    path = tmp_path / "bad.parquet"
    with pytest.raises(InputError, match="Did you mean 'label'"):
        load(write(path, label=[0, 1, 0]), label="lable")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"bad\.parquet as Parquet"):
        load(str(path))
    pq.write_table(pa.table({"front": [b"a"], "side": [b"b"], "label": [0]}), path)
    with pytest.raises(InputError, match="one column of encoded images"):
        load(str(path))


def test_many_images_are_decoded_once_into_a_cache_that_can_be_mapped(tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_CACHE", str(tmp_path / "cache"))
    grey, colour = np.full((200, 200), 7, np.uint8), images(1, 200, 200, 3)[0]
    path = write(tmp_path / "a.parquet", [grey] * 120 + [colour], label=[0] * 120 + [1])
    first = load(path).train.x
    (cached,) = tmp_path.glob("cache/**/*.npy")
    written = cached.stat().st_mtime_ns
    monkeypatch.setenv("COVEY_MAP_MB", "1")
    second = load(path).train.x

    assert np.array_equal(first, [[grey] * 3] * 120 + [colour.transpose(2, 0, 1)])
    assert np.array_equal(second, first)
    assert cached.stat().st_mtime_ns == written
    assert len(pickle.dumps(second)) < 800

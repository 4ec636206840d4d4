"""The examples that start from files."""

import csv
import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.heavy


def test_the_table_comes_within_a_point_of_pooled_training(tmp_path):
    main, gaps = runpy.run_path(EXAMPLES / "table.py")["main"], []
    for seed in range(5):  # one test row is worth 0.7 points
        result, _ = main(tmp_path, seed, engine="inline", out=tmp_path / f".run{seed}", progress=False)
        gaps.append(result.summary["baselines"]["pooled"]["accuracy"] - result.accuracy)
        with open(result.path / "predictions.csv") as file:
            right = [row["prediction"] == row["diagnosis"] for row in csv.DictReader(file)]
        assert np.mean(right) == pytest.approx(result.accuracy)
        assert result.accuracy > 0.93
    assert np.mean(gaps) < 0.01


def test_image_folders_teach_more_digits_than_any_site_has(tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_CACHE", str(tmp_path / "cache"))
    main = runpy.run_path(EXAMPLES / "image_folders.py")["main"]
    result, prediction = main(tmp_path / "images", engine="inline", out=tmp_path / "run", progress=False)
    truth = [Path(file).parent.name for file in prediction.keys["file"]]
    assert np.mean(prediction.values == truth) == pytest.approx(result.accuracy)
    assert result.accuracy > 0.9

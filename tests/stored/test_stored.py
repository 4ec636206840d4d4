"""Runs that earlier releases stored still open and resume, to rounding: other CPUs give other bits."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from sites import arrays, background, until

import covey
from covey.runs.configuration import read_settings

SITES = ("north", "south")


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def assert_same_model(found, expected):
    for name, values in arrays(expected).items():
        np.testing.assert_allclose(arrays(found)[name], values, atol=1e-5)


def course(result):
    keys = ("task", "name", "round", "status", "bytes_down", "bytes_up")
    return sorted(tuple(task[key] for key in keys) for task in result.events("task"))


@pytest.mark.parametrize("name", ["simulation", "server"])
def test_a_stored_run_is_drawn(stored, name):
    assert all(site in covey.report(stored / name).read_text(encoding="utf-8") for site in SITES)


@pytest.mark.parametrize("name", ["simulation", "server", "north"])
def test_a_stored_model_predicts(stored, name):
    x, weights = np.load(stored / "data/test.npz")["x"], arrays(stored / name)
    odds = np.exp(np.tanh(x @ weights["0.weight"].T + weights["0.bias"]) @ weights["2.weight"].T)
    found = covey.predict(stored / name, x).probabilities
    np.testing.assert_allclose(found, odds / odds.sum(1, keepdims=True), atol=1e-5)


def test_a_stored_simulation_extends_as_an_unbroken_one(stored, run):
    unbroken = run(stored / "simulation/config.toml", rounds=6)
    extended = covey.resume(stored / "simulation", rounds=6, progress=False)
    assert_same_model(extended, unbroken)
    assert course(extended) == course(unbroken)
    assert extended.summary["simulated_seconds"] == pytest.approx(unbroken.summary["simulated_seconds"])


def test_a_stored_federation_goes_on_with_its_stored_sites(stored, run):
    config = stored / "server/config.toml"
    unbroken = run(config)
    config.write_text(config.read_text().replace(read_settings(config)["listen"], "127.0.0.1:0"))
    server = background(covey.resume, stored / "server", progress=False)
    until(lambda: server.done() or read_settings(config)["listen"] != "127.0.0.1:0")
    assert not server.done(), server.exception()
    common = {"model": f"{stored}/model.py:tiny", "address": read_settings(config)["listen"], "patience": 20}
    sites = [
        background(
            covey.join,
            stored / f"{n}.toml",
            data=stored / "data" / n,
            out=stored / n,
            progress=False,
            **common,
        )
        for n in SITES
    ]
    for ended in (*sites, server):
        assert_same_model(ended.result(120), unbroken)
    assert course(server.result()) == course(unbroken)
    assert [(one.name, one.revoked) for one in covey.invitations(stored / "server")] == [
        (name, False) for name in SITES
    ]

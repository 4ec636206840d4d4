"""Whole runs on the stacked path."""

import numpy as np
import pytest
import torch
from small import BLOBS, PICTURES, bits, story, tiny, weights

import covey
from covey.learners.torch.stacked.stack import Stack
from covey.runs.trees import load_tree
from covey.simulation.blocks import _cuts

UNEVEN = {**BLOBS, "model": tiny, "clients": 16, "per_round": 12, "partition": "dirichlet:1", "batch_size": 4}
PLANS = {
    "momentum": {"momentum": 0.9, "keep_optimizer": True},
    "fedprox": {"algorithm": "fedprox"},
    "scaffold": {"algorithm": "scaffold", "momentum": 0.5},
    "feddyn": {"algorithm": "feddyn"},
    "fedbuff": {"algorithm": "fedbuff+fedpvr", "fleet": "edge", "lr_schedule": "cosine"},
    "deadline": {"fleet": "edge", "over_select": 0.25, "failure": 0.1},
    "slices": {"algorithm": "fedrolex", "width": (0.5, 1.0), "fleet": "edge"},
    "mask": {"view": "mask:0.6"},
    "validation": {"validate_locally": "best", "local_epochs": 3, "holdout": 0.2},
    "local layers": {"local_layers": "last", "holdout": 0.2, "test_locally": True},
    "faulty": {"faulty": 0.2, "merge": "median"},
}


@pytest.fixture
def stacks(monkeypatch):
    """The number of clients in each stack that ran."""
    sizes, build = [], Stack.__init__
    monkeypatch.setattr(Stack, "__init__", lambda *args: (sizes.append(len(args[-1])), build(*args))[1])
    return sizes


def notices(result):
    return [record["message"] for record in story(result) if record["event"] == "notice"]


@pytest.mark.parametrize("plan", PLANS)
def test_a_stacked_run_agrees_with_the_ordinary_one(run, stacks, plan):
    ordinary = run(**UNEVEN, **PLANS[plan], rounds=3, stacking=False)
    assert not stacks
    stacked = run(**UNEVEN, **PLANS[plan], rounds=3)
    assert max(stacks) > 1
    torch.testing.assert_close(weights(stacked), weights(ordinary), rtol=1e-4, atol=1e-5)
    assert stacked.summary["simulated_seconds"] == ordinary.summary["simulated_seconds"]


@pytest.mark.parametrize("plan", [{}, {"algorithm": "fedbuff", "downlink": "8bit"}])
def test_large_layers_that_are_deferred_agree_too(run, plan):
    settings = {**UNEVEN, **plan, "model": "mlp", "rounds": 2}
    stacked, ordinary = run(**settings), run(**settings, stacking=False)
    torch.testing.assert_close(weights(stacked), weights(ordinary), rtol=1e-3, atol=2e-4)


def test_the_log_says_which_path_ran_and_why(run):
    def recurrent():
        return torch.nn.GRUCell(6, 3)

    def said(**settings):
        return next(
            line for line in notices(run(**UNEVEN | settings, rounds=1)) if line.startswith("Clients train")
        )

    assert "stacked, up to 3 in one pass" in said()
    assert "stacked, up to 6 in one pass" in said(block_size=6)
    assert "because stacking is off" in said(stacking=False)
    assert "because few work at once" in said(per_round=2)
    assert "sketches" in said(algorithm="comfetch")
    assert "one by one, because" in said(model=recurrent)


def test_a_client_that_raises_in_a_stack_fails_alone(run):
    def model():
        return torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Flatten(), torch.nn.Linear(8, 2))

    rng = np.random.default_rng(0)
    shards = [(rng.integers(5, size=(9 - (n == 5), 2)), np.arange(9 - (n == 5)) % 2) for n in range(8)]
    shards[5][0][3] = 99
    result = run(data=shards, test=shards[0], model=model, rounds=1)
    assert any("stacked" in line for line in notices(result))
    assert [r["client"] for r in story(result) if r.get("status") == "failed"] == [5]
    assert result.summary["tasks"]["accepted"] == 7


@pytest.mark.parametrize(
    "plan",
    [{"algorithm": "fedbuff+scaffold", "state_memory_mb": 0}, {"algorithm": "fedasync", "deadline": 6.0}],
)
def test_a_resume_in_the_middle_of_a_block_gives_the_same_bits(run, plan):
    settings = {**UNEVEN, "model": "mlp", "fleet": "edge", "jitter": 0.5, "uplink": "topk:0.2", **plan}
    whole, part = run(**settings, rounds=4), run(**settings, rounds=2)
    blocks = load_tree(part.path / "checkpoint.safetensors")["driver"]["blocks"]
    assert any(block["gone"] for block in blocks["closed"])
    covey.resume(part.path, rounds=4, progress=False, data=BLOBS["data"], test=BLOBS["test"])
    assert bits(part) == bits(whole)
    assert story(part) == story(whole)


@pytest.mark.heavy
@pytest.mark.parametrize("algorithm", ["fedavg", "fedbuff"])
def test_stacked_bits_do_not_depend_on_the_workers(run, algorithm):
    settings = {**UNEVEN, **PICTURES, "model": "lenet", "algorithm": algorithm, "fleet": "edge", "rounds": 3}
    runs = [run(**settings), *(run(**settings, engine="processes", workers=count) for count in (1, 3))]
    assert any("stacked, up to 3" in line for line in notices(runs[0]))
    assert len({bits(result) for result in runs}) == 1


def test_blocks_are_even_and_never_too_long():
    for tasks in range(60):
        for size in range(1, 30):
            lengths = np.diff(_cuts(tasks, size))
            assert lengths.sum() == tasks
            assert all(max(lengths.max() - 1, 1) <= length <= size for length in lengths)

"""The examples that use Python objects, run as they are but for less time."""

import runpy
from pathlib import Path

import pytest
import torch
from small import weights

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_custom_model_beats_every_client_alone(tmp_path):
    main = runpy.run_path(EXAMPLES / "custom_model.py")["main"]
    summary = main(rounds=10, engine="inline", out=tmp_path, progress=False).summary
    assert (
        summary["metrics"]["top_two"]
        > summary["accuracy"]
        > 0.85
        > 0.5
        > summary["baselines"]["alone"]["best"]
    )


@pytest.mark.heavy
def test_lora_learns_and_only_the_adapters_and_the_head_travel(tmp_path):
    example = runpy.run_path(EXAMPLES / "lora.py")
    result = example["main"](rounds=2, clients=2, eval_every=2, workers=2, out=tmp_path, progress=False)
    trained = {name for name, parameter in result.model.named_parameters() if parameter.requires_grad}
    assert all("lora_" in name or "classifier" in name for name in trained)
    size = 4 * sum(result.model.get_parameter(name).numel() for name in trained)
    for task in result.events("task"):
        assert size < task["bytes_down"] < 1.01 * size
        assert size < task["bytes_up"] < 1.01 * size
    saved, fresh = weights(result), example["make_model"](3).state_dict()
    assert all(
        torch.equal(saved[name], fresh[name])
        for name in fresh
        if "transformer" in name and name not in trained
    )
    assert all(saved[name].any() for name in trained if "lora_B" in name)  # they start at zero
    assert result.summary["loss"] < 1.05  # guessing among three gives 1.10

"""Runs that every engine must repeat bit for bit, and models that misbehave in a worker."""

import time

from small import PICTURES, bits, story

from covey.algorithms import ALGORITHMS

# The mlp's tensors are large enough to travel beside the pickle, and clients' state is kept on disk.
COMMON = {
    "model": "mlp",
    "clients": 6,
    "per_round": 4,
    "rounds": 2,
    "fleet": "edge",
    "holdout": 0.2,
    "state_memory_mb": 0,
    "progress": False,
    **PICTURES,
}
CASES = {name: {"algorithm": name, **COMMON} for name in ALGORITHMS}

# A model that runs $TROUBLE in each pass, unless it is stacked.
# Dropout draws from the global generator, which the coordinator must not disturb.
MODEL_FILE = """
import os, pathlib, time
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        if trouble := os.environ.get("TROUBLE"):
            exec(trouble, {"os": os, "pathlib": pathlib, "time": time, "self": self})
        return super().forward(x.flatten(1))

def make(input_shape, num_classes):
    return Net(nn.Linear(256, 32), nn.Dropout(0.2), nn.Linear(32, num_classes))
"""


def outcome(folder):
    return bits(folder), [record for record in story(folder) if record["event"] != "notice"]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)

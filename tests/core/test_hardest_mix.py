"""Buffered asynchrony, sub-models, control variates, 8-bit messages and lost replies, all at once."""

import numpy as np
import pytest
from toy import Federation, sliceable, two_layer_problem, two_layers

from covey.core.events import Status
from covey.core.local import Local
from covey.core.plan import Plan
from covey.parts import Buffered, Channels, ControlVariates, Mean, Mix, Polynomial, Quantised, Rounds


def federation(schedule, merge):
    plan = Plan(
        schedule,
        Local(lr=0.03, batch_size=4),
        view=Channels(),
        rules=[ControlVariates()],
        downlink=Quantised(8),
        uplink=Quantised(8),
        merge=merge,
    )
    weights, clients = two_layer_problem()
    return Federation(
        plan,
        clients,
        weights,
        two_layers,
        seconds=[1, 2.3, 3, 4.1, 5, 8],
        lose=0.2,
        schema=sliceable(weights),
    )


MIXES = [
    (Buffered(4, buffer=3), Mean(Polynomial())),
    (Buffered(4, deadline=6), Mix(0.5, Polynomial())),
    (Rounds(3, over_select=0.5, deadline=6), Mean()),
]


@pytest.mark.parametrize(("schedule", "merge"), MIXES)
def test_it_learns_and_the_controls_agree_after_every_event(schedule, merge):
    run, errors = federation(schedule, merge), []
    before = run.loss()
    run.run(60, lambda run: errors.append(run.population_error("controls")))
    assert max(errors) < 1e-13
    assert run.loss() < before / 4
    assert len(run.settled(Status.LOST)) > 10
    assert np.abs(run.server.state.rules["controls"]["first"]).max() > 1e-4


@pytest.mark.parametrize(("schedule", "merge"), MIXES)
def test_a_server_rebuilt_from_its_snapshot_after_every_event_gives_the_same_bits(schedule, merge):
    def rebuild(run):
        snapshot, run.server = run.server.snapshot(), run.new_server()
        run.server.restore(snapshot)

    unbroken, broken = federation(schedule, merge).run(10), federation(schedule, merge).run(10, rebuild)
    for name, values in unbroken.server.weights.items():
        assert values.tobytes() == broken.server.weights[name].tobytes()

"""What a dense task costs on a fleet, for parts that trade time against something else."""

import numpy as np

from covey.core.aids import Costs
from covey.core.client import planned_operations
from covey.core.examples import Array
from covey.core.plan import Plan
from covey.core.schema import Schema
from covey.core.slots.view import Projection
from covey.simulation.fleet import Durations, Fleet

_SAMPLED_CLIENTS = 200


def typical_costs(plan: Plan, schema: Schema, fleet: Fleet, examples: Array) -> Costs:
    """The mean over the clients, without jitter."""
    size, rows = sum(schema[name].size * schema[name].dtype.itemsize for name in schema.trainable), []
    for client in np.flatnonzero(examples)[:_SAMPLED_CLIENTS].tolist():
        durations = Durations(fleet.device(client))
        compute = durations.compute(planned_operations(plan, Projection(schema), int(examples[client])))
        latency = 2 * durations.device.latency
        rows.append((compute, durations.download(size) + durations.upload(size) - latency, latency))
    return Costs(*np.mean(rows, 0).tolist())

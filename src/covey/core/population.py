"""Keeps each rule's population mean true when the clients change.

The server holds the mean of the clients' memories, and not the memories. A newcomer's is zero, so the mean
only shrinks. But one that is lost or withdrawn cannot be taken out, so all start again, in a new era.
"""

from dataclasses import replace

import numpy as np

from covey.core.buffer import Buffer
from covey.core.events import Enrolled
from covey.core.intake import Intake
from covey.core.plan import Plan
from covey.core.roster import Roster
from covey.core.slots.rule import Reduction
from covey.core.step import Global


def weight_of(plan: Plan, roster: Roster) -> float:
    return float(roster.examples.sum() if plan.weighting == "examples" else len(roster.active))


def enrol(event: Enrolled, roster: Roster, state: Global, buffer: Buffer) -> tuple[Intake, Global]:
    """Changes the roster and the buffer in place."""
    old, client = buffer.intake, event.client
    counted = client < len(roster.examples) and roster.examples[client] > 0 and roster.trained[client]
    renewing = bool(counted and (event.forgetful or event.examples != roster.examples[client]))
    roster.enrol(client, event.examples, event.memory, event.forgetful)
    weight = weight_of(old.plan, roster) or old.population_weight
    buffer.intake = replace(old, population_weight=weight)
    if renewing:
        return start_era(state, buffer)
    return buffer.intake, _scaled(state, buffer, old.population_weight / weight)


def start_era(state: Global, buffer: Buffer) -> tuple[Intake, Global]:
    buffer.intake = replace(buffer.intake, era=buffer.intake.era + 1)
    return buffer.intake, _scaled(state, buffer, 0.0)


def _scaled(state: Global, buffer: Buffer, factor: float) -> Global:
    old, rules = buffer.intake, dict(state.rules)
    for rule, side in old.plan.side_data(old.schema).items():
        if side.reduction is Reduction.POPULATION_MEAN:
            rules[rule] = {name: np.asarray(factor * values) for name, values in rules[rule].items()}
            for values in buffer.tally.side[rule].values.values() if rule in buffer.tally.side else ():
                values *= factor
    return replace(state, rules=rules)

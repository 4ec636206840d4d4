"""How many tasks go to a worker together."""

from covey.core.client import planned_operations
from covey.core.examples import Array
from covey.core.plan import Plan
from covey.core.schema import Schema
from covey.core.slots.view import Projection

# With this much training for each parameter, handing a block's sum over is a small part of its cost.
_OPERATIONS_PER_PARAMETER = 2000
_LARGEST = 20
_FEWEST_BLOCKS = 4
_MOST_STATE_VALUES = 4_000_000  # clients' state is not summed, so a block brings back each one's


def block_size(plan: Plan, schema: Schema, examples: Array) -> int:
    """From the plan and the model, never from the number of workers, because it decides how sums round."""
    if not plan.summable:
        return 1
    typical = max(int(examples.sum() // (examples > 0).sum()), 1)
    operations = max(planned_operations(plan, Projection(schema), typical), 1)
    enough = int(_OPERATIONS_PER_PARAMETER * schema.parameters / operations)
    largest = min(_LARGEST, _MOST_STATE_VALUES // schema.parameters) if plan.stateful else _LARGEST
    return max(min(enough, largest, plan.schedule.per_round // _FEWEST_BLOCKS), 1)

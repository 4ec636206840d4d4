"""A task's way out: project > encode."""

from dataclasses import dataclass, field

from covey.core import messages, seeds
from covey.core.events import Ticket
from covey.core.messages import Fields, Task
from covey.core.packing import RAW, pack, plain, present
from covey.core.plan import Plan
from covey.core.schema import Schema, Tensors
from covey.core.slots.codec import Codec
from covey.core.slots.view import VERSION


@dataclass(frozen=True)
class Published:
    """What tasks of one version are built from. It is kept while any of them is out."""

    model: Tensors
    rules: dict[str, Tensors]


@dataclass
class Outlet:
    """Gives the same message for the same ticket, however often and however late it is asked."""

    plan: Plan
    schema: Schema
    frozen: Tensors
    seed: int
    _shared: tuple[int, Fields] | None = field(default=None, init=False)

    def task(self, ticket: Ticket, published: Published, gifts: Fields) -> Task:
        """`gifts` is what stages left for this client."""
        if ticket.selection and VERSION not in ticket.selection:
            fields = self._fields(ticket, published)
        else:
            if self._shared is None or self._shared[0] != ticket.version:
                self._shared = (ticket.version, self._fields(ticket, published))
            fields = self._shared[1]
        selection = {VERSION: ticket.selection[VERSION]} if ticket.holds else ticket.selection
        fields = present({messages.SELECTION: plain(selection)}) | fields
        if self.frozen and ticket.first:
            fields = fields | {messages.FROZEN: plain(self.frozen)}
        seed = seeds.derive(self.seed, "task", ticket.client, ticket.turn)
        return Task(ticket.task, ticket.round, ticket.last_accepted, seed, ticket.lr, fields=fields | gifts)

    def _fields(self, ticket: Ticket, published: Published) -> Fields:
        plan, schema = self.plan, self.schema
        projection = plan.view.projection(schema, ticket.selection)

        def write(codec: Codec, name: str, source: Tensors, names: tuple[str, ...]) -> Fields:
            tensors = projection.project_all({tensor: source[tensor] for tensor in names})
            return {name: pack(codec, schema, tensors, seeds.derive(self.seed, name, ticket.version))}

        fields = write(plan.downlink, messages.WEIGHTS, published.model, schema.trainable)
        fields |= write(RAW, messages.BUFFERS, published.model, schema.buffers)
        for rule, state in published.rules.items():
            fields |= write(plan.downlink, rule, state, tuple(state))
        return present(fields)

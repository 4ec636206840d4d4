"""A task's way out: project > encode."""

from dataclasses import dataclass, field

from covey.core import downloads, messages, seeds
from covey.core.events import Ticket
from covey.core.memory import State
from covey.core.messages import Fields, Task
from covey.core.packing import RAW, pack, plain, present
from covey.core.plan import Plan
from covey.core.schema import Schema, Tensors
from covey.core.slots.view import VERSION, digest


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
    _shared: tuple[tuple[int, int], Fields] | None = field(default=None, init=False)

    def task(self, ticket: Ticket, published: Published, gifts: Fields, held: State) -> Task:
        """`gifts` is what stages left for this client, and `held` what its downloads did."""
        key = (ticket.version, digest(ticket.selection))
        if downloads.continues(self.plan, ticket.selection, held):
            fields = self._fields(ticket, published, held)
        else:
            if self._shared is None or self._shared[0] != key:
                self._shared = (key, self._fields(ticket, published, None))
            fields = self._shared[1]
        selection = {VERSION: ticket.selection[VERSION]} if ticket.holds else ticket.selection
        fields = {messages.SELECTION: plain(selection)} | fields
        if ticket.first:
            fields[messages.FROZEN] = plain(self.frozen)
            fields[messages.LOCAL] = plain({name: published.model[name] for name in self.schema.local})
        seed = seeds.derive(self.seed, "task", ticket.client, ticket.turn)
        fields = present(fields | gifts)
        batch_size, epochs, steps = ticket.work
        return Task(
            ticket.task,
            ticket.round,
            ticket.last_accepted,
            seed,
            ticket.lr,
            messages.TRAINING,
            ticket.era,
            batch_size,
            epochs,
            steps,
            fields,
        )

    def _fields(self, ticket: Ticket, published: Published, held: State | None) -> Fields:
        plan, schema = self.plan, self.schema
        projection = plan.view.projection(schema, ticket.selection)
        weights = {name: published.model[name] for name in schema.trainable}
        sources = {messages.WEIGHTS: weights} | published.rules
        tensors = {field: projection.project_all(source) for field, source in sources.items()}
        fields = downloads.write(plan, schema, tensors, held, seeds.derive(self.seed, "down", ticket.version))
        buffers = projection.project_all({name: published.model[name] for name in schema.buffers})
        return fields | {messages.BUFFERS: pack(RAW, schema, buffers)}

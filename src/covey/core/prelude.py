"""The server's side of a plan's stages.

Each stage asks every reachable client once, and again if it drops out. It concludes when nobody is at work
and nobody else can be reached, so a client that stays offline does not hold the run up.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from covey.core import events, seeds
from covey.core.aids import Aids
from covey.core.events import Action, Dropped, Status, Ticket
from covey.core.messages import Fields, InvalidMessage, Reply, Task
from covey.core.packing import from_plain, plain, present
from covey.core.roster import Roster
from covey.core.schema import Schema, Tensors
from covey.core.slots.stage import Gathering, Stage
from covey.core.step import Global
from covey.errors import describe

_ATTEMPTS = 3


class Prelude:
    def __init__(
        self, stages: Sequence[Stage], schema: Schema, roster: Roster, seed: int, aids: Aids
    ) -> None:
        for stage in stages:
            stage.check_model(schema)
        self._stages, self._schema, self._roster, self._seed = stages, schema, roster, seed
        self._aids, self._number = aids, 0
        self._attempts: dict[int, int] = {}
        self._answers: dict[int, tuple[int, Tensors]] = {}  # by client, with the task
        self._gifts: dict[int, dict[str, Tensors]] = {}
        self._last_reason = ""

    @property
    def active(self) -> bool:
        return self._number < len(self._stages)

    def task(self, ticket: Ticket, state: Global) -> Task:
        stage = self._stages[ticket.stage]
        fields = present({stage.name: plain(stage.brief(self._schema, state.model, state.view, self._aids))})
        seed = seeds.derive(self._seed, "stage", ticket.stage, ticket.client)
        return Task(
            ticket.task, ticket.round, ticket.last_accepted, seed, ticket.lr, ticket.stage, fields=fields
        )

    def gifts_for(self, client: int) -> Fields:
        return {stage: plain(gift) for stage, gift in self._gifts.get(client, {}).items()}

    def delivered(self, client: int) -> None:
        self._gifts.pop(client, None)

    def handle(
        self, event: events.Event, now: float, tickets: dict[int, Ticket], state: Global
    ) -> tuple[list[Action], Global]:
        match event:
            case events.Woken(reachable):
                busy = {ticket.client for ticket in tickets.values()}
                wanted = [c for c in self._roster.active.tolist() if self._wanted(c) and c not in busy]
                needed = self._stages[self._number].clients
                room = None if needed is None else needed - len(self._answers) - len(tickets)
                new = [self._issue(client, now) for client in islice(filter(reachable, wanted), room)]
                tickets.update({ticket.task: ticket for ticket in new})
                if tickets:
                    return [events.Dispatch((ticket,)) for ticket in new], state
                return self._conclude(state) if self._answers or not wanted else ([events.Starved()], state)
            case events.Replied(reply) if reply.task in tickets:
                settled = self._receive(tickets.pop(reply.task), reply)
            case Dropped(task, status, reason) if task in tickets:
                settled = events.Settled(tickets.pop(task), status, reason)
            case _:
                return [], state
        self._last_reason = settled.reason
        if settled.status in (Status.REJECTED, Status.FAILED):
            self._attempts[settled.ticket.client] = _ATTEMPTS  # the same task would end the same way
        again = not tickets or self._wanted(settled.ticket.client)
        return [settled, events.Wake(now)] if again else [settled], state

    def _wanted(self, client: int) -> bool:
        return client not in self._answers and self._attempts.get(client, 0) < _ATTEMPTS

    def _issue(self, client: int, now: float) -> Ticket:
        self._attempts[client] = self._attempts.get(client, 0) + 1
        return Ticket(
            task=self._roster.next_task(),
            client=client,
            turn=-(self._number * _ATTEMPTS + self._attempts[client]),  # apart from training's turns
            examples=int(self._roster.examples[client]),
            version=0,
            round=0,
            last_accepted=int(self._roster.last_accepted[client]),
            lr=0.0,
            issued=now,
            selection={},
            stage=self._number,
        )

    def _receive(self, ticket: Ticket, reply: Reply) -> events.Settled:
        stage = self._stages[self._number]
        try:
            if reply.fields.keys() - {stage.name}:
                raise InvalidMessage(f"it holds more than the {stage.name} stage's data")
            sent = from_plain(reply.fields, stage.name)
            stage.validate(self._schema, ticket.examples, sent)
        except InvalidMessage as problem:
            return events.Settled(ticket, Status.REJECTED, str(problem))
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            return events.Settled(ticket, Status.REJECTED, f"it cannot be read ({describe(error)})")
        self._answers[ticket.client] = (ticket.task, sent)
        self._roster.last_accepted[ticket.client] = ticket.task
        return events.Settled(ticket, Status.ACCEPTED)

    def _conclude(self, state: Global) -> tuple[list[Action], Global]:
        stage = self._stages[self._number]
        if not self._answers:
            return [
                events.Halt(f"No client completed the {stage.name} stage. The last: {self._last_reason}")
            ], state
        tasks, sent = zip(*(self._answers[client] for client in sorted(self._answers)), strict=True)
        rng = seeds.stream(self._seed, "conclusion", self._number)
        conclusion = stage.conclude(
            Gathering(self._schema, list(sent), self._roster.active.tolist(), rng, state.model, state.view)
        )
        for client, gift in conclusion.gifts.items():
            self._gifts.setdefault(client, {})[stage.name] = gift
        self._number, self._attempts, self._answers = self._number + 1, {}, {}
        values = sum(array.size for arrays in sent for array in arrays.values())
        stepped = events.Stepped(tasks, values, {stage.name: conclusion.observations})
        state = replace(state, model=state.model | conclusion.model, view=state.view | conclusion.view)
        return [stepped, events.Notice(conclusion.notice), events.Wake(None)], state

    def snapshot(self) -> dict[str, Any]:
        return {
            "number": self._number,
            "last_reason": self._last_reason,
            "attempts": list(self._attempts.items()),
            "answers": list(self._answers.items()),
            "gifts": list(self._gifts.items()),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self._number, self._last_reason = saved["number"], saved["last_reason"]
        self._attempts, self._answers = dict(saved["attempts"]), dict(saved["answers"])
        self._gifts = {client: dict(gifts) for client, gifts in saved["gifts"]}

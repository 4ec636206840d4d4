"""The end of a real run: each site fetches the final model, and reports its score."""

import queue
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from covey.core import wire
from covey.core.driver import Idle
from covey.core.learner import Score
from covey.core.messages import NO_TASK, Task
from covey.core.packing import plain, present
from covey.core.schema import Role, Tensors
from covey.core.server import Server
from covey.data.naming import listed
from covey.errors import InputError
from covey.network.members import Attendance, Member
from covey.network.protocol import FINAL, FINAL_MODEL, FINAL_VIEW
from covey.network.seats import Arrived, Delivered, Finished, Left, Offer, Seats
from covey.runs.settings import Settings
from covey.runs.trees import load_tree, save_tree

_SILENCES = 20  # that a connected site may take to save and score the model


@dataclass(frozen=True)
class Farewell:
    seats: Seats
    attendance: Attendance
    settings: Settings
    record: Path  # of who has which model, so that a resume waits for the others only
    measured: bool  # whether the server could measure the running statistics, if the plan needs that
    say: Callable[[str], None]

    def hand_out(
        self, server: Server, weights: Tensors, members: list[Member], now: Callable[[], float], idle: Idle
    ) -> dict[str, Score]:
        # A site needs the view's state to export its local layers as the server did the rest.
        unsent = () if server.plan.send_frozen else server.schema.names(Role.FROZEN)
        weights = {name: values for name, values in weights.items() if name not in unsent}
        fields = {
            FINAL_MODEL: plain(weights),
            FINAL_VIEW: plain(server.state.view if server.schema.local else {}),
        }
        final = Task(FINAL, server.rounds, NO_TASK, 0, 0.0, fields=present(fields))
        offer, seats = Offer(final, wire.length(final), measure=not self.measured), self.seats
        offers = {
            (member.name, member.instance): replace(offer, last_accepted=int(task))
            for member, task in zip(members, server.roster.last_accepted, strict=True)
            if member.examples
        }
        for (name, _), own in offers.items():
            seats.offer(name, own)
        scores, began = self._reported(server.version), time.monotonic()

        def awaited() -> list[str]:
            names = (
                name for name, _ in offers if name not in scores and self.attendance.reachable(name, now())
            )
            patience = _SILENCES * self.settings.silence_seconds
            return [
                n
                for n in names
                if not (s := seats.get(n)) or time.monotonic() - max(s.moved, began) < patience
            ]

        if awaited():
            self.say(f"Giving the final model to {listed(awaited())}.")
        while awaited():
            try:
                with idle():
                    news = seats.news.get(timeout=0.1)
            except queue.Empty:
                continue
            match news:
                case Arrived(name, profile):
                    self.attendance.arrive(name)
                    seats.offer(name, offers.get((name, profile.instance), offer))
                case Left(name):
                    self.attendance.expect(name, now() + self.settings.grace_seconds)
                case Delivered():
                    news.answer.set_result("the run was over")
                case Finished(name, held_out):
                    scores[name] = held_out.score
                    save_tree(
                        self.record,
                        [server.version, [(n, vars(s)) for n, s in scores.items()]],
                        durable=False,
                    )
        return scores

    def _reported(self, version: int) -> dict[str, Score]:
        try:
            given, scores = load_tree(self.record)
        except InputError:
            return {}
        return {name: Score(**score) for name, score in scores if given == version}

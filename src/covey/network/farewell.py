"""The end of a real run: each site fetches the final model, and reports its score."""

import queue
import time
from collections.abc import Callable
from dataclasses import replace

from covey.core import wire
from covey.core.driver import Idle
from covey.core.learner import Score
from covey.core.messages import NO_TASK, Task
from covey.core.packing import plain, present
from covey.core.schema import Tensors
from covey.core.server import Server
from covey.network.members import Attendance
from covey.network.protocol import FINAL
from covey.network.seats import Arrived, Delivered, Finished, Left, Offer, Seats
from covey.runs.settings import Settings

MODEL, VIEW = "model", "view"

_SILENCES = 20  # that a connected site may take to save and score the model


def hand_out(
    server: Server,
    weights: Tensors,
    seats: Seats,
    clients: dict[str, int],
    attendance: Attendance,
    settings: Settings,
    now: Callable[[], float],
    idle: Idle,
) -> dict[str, Score]:
    # A site needs the view's state to export its local layers as the server did the rest.
    fields = {MODEL: plain(weights), VIEW: plain(server.state.view if server.schema.local else {})}
    final = Task(FINAL, server.rounds, NO_TASK, 0, 0.0, fields=present(fields))
    offer = Offer(final, wire.length(final))
    for name, client in clients.items():
        seats.offer(name, replace(offer, last_accepted=int(server.roster.last_accepted[client])))
    scores, began = dict[str, Score](), time.monotonic()

    def awaited(name: str) -> bool:
        seat = seats.get(name)
        idling = seat and time.monotonic() - max(seat.moved, began) > _SILENCES * settings.silence_seconds
        return name not in scores and attendance.reachable(name, now()) and not idling

    while any(map(awaited, clients)):
        try:
            with idle():
                news = seats.news.get(timeout=0.1)
        except queue.Empty:
            continue
        match news:
            case Arrived(name):
                attendance.arrive(name)
                seats.offer(name, seats.offer_to(name) or offer)
            case Left(name):
                attendance.expect(name, now() + settings.grace_seconds)
            case Delivered():
                news.answer.set_result("the run was over")
            case Finished(name, held_out):
                scores[name] = held_out.score
    return scores

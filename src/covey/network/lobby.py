"""Waits for the first sites, and says for whom."""

import time
from collections.abc import Callable

from covey.data.naming import listed, natural_key
from covey.network.protocol import Order, Problem
from covey.network.seats import Seat, Seats

_POLL_SECONDS = 0.05
_SECONDS_BETWEEN_LINES = 1.0


def await_problem(seats: Seats, count: int, say: Callable[[str], None]) -> Problem:
    """For a server without data: the shape that most sites have, and all of their classes."""
    problems = [
        seat.profile.problem for seat in _await(seats, count, lambda seat: bool(seat.profile.problem), say)
    ]
    kinds = [(p.input_shape, p.classes is None) for p in problems if p]
    alike = [p for p in problems if p and (p.input_shape, p.classes is None) == max(kinds, key=kinds.count)]
    if len({problem.classes for problem in alike}) == 1:
        return alike[0]
    classes = tuple(sorted({name for problem in alike for name in problem.classes or ()}, key=natural_key))
    return alike[0].model_copy(update={"classes": classes, "outputs": len(classes)})


def await_sites(seats: Seats, count: int, say: Callable[[str], None]) -> list[Seat]:
    """In the order of their names, as a simulation numbers its clients' folders."""
    return _await(seats, count, lambda seat: seat.ready, say)


def _await(seats: Seats, count: int, suits: Callable[[Seat], bool], say: Callable[[str], None]) -> list[Seat]:
    said, when = "", -_SECONDS_BETWEEN_LINES
    while len(here := sorted(filter(suits, seats.all()), key=lambda seat: natural_key(seat.name))) < count:
        invited = sorted(seats.invited.values(), key=natural_key)
        absent, lacking = [name for name in invited if not seats.get(name)], count - len(invited)
        line = f"Waiting for {count - len(here)} of {count} sites."
        line += f" Invited and not yet here: {listed(absent)}." if absent else ""
        line += f" Invite {lacking} more." if lacking > 0 else ""
        if line != said and time.monotonic() - when >= _SECONDS_BETWEEN_LINES:
            say(said := line)
            seats.announce(Order(note=f"The server has {len(here)} of its {count} sites."))
            when = time.monotonic()
        time.sleep(_POLL_SECONDS)
    return here[:count]

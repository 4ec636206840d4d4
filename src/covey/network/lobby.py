"""Waits for the first sites, and says for whom."""

import time
from collections.abc import Callable

from covey.data.naming import listed, natural_key
from covey.network.protocol import Order, Problem
from covey.network.seats import Seat, Seats
from covey.network.site_data import numbered

_POLL_SECONDS = 0.05
_SECONDS_BETWEEN_LINES = 1.0


def await_problem(seats: Seats, count: int, say: Callable[[str], None]) -> Problem:
    """For a server without data: the form that enough sites agree on, with all of their classes."""

    def forms() -> dict[str, list[Seat]]:
        found: dict[str, list[Seat]] = {}
        for seat in seats.all():
            if problem := seat.profile.problem:
                targets = "classes" if problem.classes else f"{problem.outputs} quantities"
                found.setdefault(f"{_form(problem)} and {targets}", []).append(seat)
        return found

    def differences() -> str:
        having = [f"{listed([seat.name for seat in group])} with {form}" for form, group in forms().items()]
        return f" Their data differs: {'; '.join(having)}." if len(having) > 1 else ""

    agreeing = _await(seats, count, lambda: max(forms().values(), key=len, default=[]), say, differences)
    problems = [seat.profile.problem for seat in agreeing if seat.profile.problem]
    # Plain numbers are positions among the names, where any site has names.
    problems = [p for p in problems if p.classes != numbered(p.outputs)] or problems
    problem = problems[0]
    if len({problem.classes for problem in problems}) > 1:
        classes = tuple(sorted({name for p in problems for name in p.classes or ()}, key=natural_key))
        problem = problem.model_copy(update={"classes": classes, "outputs": len(classes)})
    targets = (
        f"the classes {listed(problem.classes, limit=20)}" if problem.classes else "quantities to predict"
    )
    say(f"The sites have examples of {_form(problem)}, and {targets}.")
    return problem


def _form(problem: Problem) -> str:
    return problem.form if problem.inputs else f"shape {problem.input_shape}"


def await_sites(seats: Seats, count: int, say: Callable[[str], None]) -> list[Seat]:
    """In the order of their names, as a simulation numbers its clients' folders."""
    return _await(seats, count, lambda: [seat for seat in seats.all() if seat.ready], say)


def _await(
    seats: Seats,
    count: int,
    suitable: Callable[[], list[Seat]],
    say: Callable[[str], None],
    remark: Callable[[], str] = str,
) -> list[Seat]:
    said, when = "", -_SECONDS_BETWEEN_LINES
    while len(here := sorted(suitable(), key=lambda seat: natural_key(seat.name))) < count:
        invited = sorted(seats.invited.values(), key=natural_key)
        absent, lacking = [name for name in invited if not seats.get(name)], count - len(invited)
        line = f"Waiting for {count - len(here)} of {count} sites.{remark()}"
        line += f" Invited and not yet here: {listed(absent)}." if absent else ""
        line += f" Invite {lacking} more." if lacking > 0 else ""
        if line != said and time.monotonic() - when >= _SECONDS_BETWEEN_LINES:
            say(said := line)
            seats.announce(Order(note=f"The server has {len(here)} of its {count} sites.{remark()}"))
            when = time.monotonic()
        time.sleep(_POLL_SECONDS)
    return here[:count]

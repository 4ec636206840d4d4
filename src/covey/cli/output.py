"""Turns a command's error or Ctrl-C into one line and an exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from covey.errors import CoveyError, InputError
from covey.text import for_terminal


def silent() -> bool:
    """All ranks of an MPI job end alike, and rank 0 speaks for them."""
    mpi = sys.modules.get("mpi4py.MPI")
    return bool(mpi and mpi.COMM_WORLD.rank)


@contextmanager
def reported(stopped: str = "Stopped before training began.") -> Iterator[None]:
    try:
        yield
    except CoveyError as error:
        if not silent():
            print(f"Error: {for_terminal(str(error))}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt as interrupt:
        if not silent():
            print(*getattr(interrupt, "__notes__", [stopped]), file=sys.stderr)
        raise typer.Exit(130) from None

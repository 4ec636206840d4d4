"""Ordering and listing names as people expect."""

import re
from collections.abc import Sequence


def natural_key(name: str) -> tuple[list[int | str], str]:
    """Sorts `client_2` before `client_10`."""
    pieces = re.split(r"([0-9]+)", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def listed(names: Sequence[str], total: int | None = None, limit: int = 5) -> str:
    """The first few of `total` names, for a message."""
    more = (len(names) if total is None else total) - limit
    return ", ".join(names[:limit]) + (f" and {more:,} more" if more > 0 else "")

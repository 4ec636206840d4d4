"""A site's estimate of the server's clock, and a task's phases from its stamps."""

from collections import deque
from typing import NamedTuple

_SAMPLES = 8  # recent ones only, since clocks drift


class Sample(NamedTuple):
    round_trip: float
    offset: float  # the server's clock less the site's


class Offsets:
    """As in NTP: exact if both ways take equally long, and otherwise wrong by at most half the round trip."""

    def __init__(self) -> None:
        self._samples: deque[Sample] = deque(maxlen=_SAMPLES)

    def note(self, sent: float, server: float, back: float) -> None:
        self._samples.append(Sample(back - sent, server - (sent + back) / 2))

    def __bool__(self) -> bool:
        return bool(self._samples)

    @property
    def best(self) -> Sample:
        return min(tuple(self._samples))


def phases(sent: float, received: float, answered: float, arrived: float) -> tuple[float, float, float]:
    """Download, compute and upload. None is negative and they fill the span, whatever the site's stamps."""
    span = max(arrived - sent, 0.0)
    compute = min(max(answered - received, 0.0), span)
    download = min(max(received - sent, 0.0), span - compute)
    return download, compute, span - compute - download

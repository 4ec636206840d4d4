"""What every kind of worker has in common: its environment, and how it answers a job."""

import ctypes
import platform
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from covey.core.examples import Inputs
from covey.data.arrays.concatenated import Concatenated
from covey.data.arrays.mapped import Mapped
from covey.errors import describe
from covey.simulation.workshop import Job, Setup, Workshop

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
# glibc otherwise returns each large gradient to the system, and every step faults its pages in again.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 31)}


def keep_memory() -> None:
    """The same, for a process that someone else started."""
    if platform.libc_ver()[0] == "glibc":
        for option, name in ((-3, "MALLOC_MMAP_THRESHOLD_"), (-1, "MALLOC_TRIM_THRESHOLD_")):
            ctypes.CDLL(None).mallopt(option, min(int(KEEP_MEMORY[name]), 2**31 - 1))


def release_memory() -> None:
    """Returns freed memory that glibc still holds, such as what reading the data took."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Answer(NamedTuple):
    result: Any = None
    failure: str | None = None


class Bench:
    """The set-up and each job come as functions, so that a failure to unpack them is an answer too."""

    def __init__(self, setup: Callable[[], Setup], device: str) -> None:
        self._setup, self._device = setup, device
        self._workshop: Workshop | None = None

    def answer(self, job: Callable[[], Job]) -> Answer:
        try:
            self._workshop = self._workshop or self._open()
            return Answer(self._workshop.run(job()))
        except (Exception, SystemExit) as error:
            return Answer(failure=describe(error))

    def _open(self) -> Workshop:
        setup = self._setup()
        _require_files(setup.data.training.pool.x)
        return Workshop(setup, self._device)


def _require_files(inputs: Inputs) -> None:
    """In a task, a file that this machine lacks would pass for a client's failure."""
    if isinstance(inputs, Concatenated):
        for piece in inputs.pieces:
            _require_files(piece)
    elif isinstance(inputs, Mapped):
        inputs.read(np.arange(0))

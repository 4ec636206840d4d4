"""The event log: one JSON object on each line, with null for a number that is not finite."""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from covey.errors import require
from covey.runs.files import writing

FORMAT = 1
Record = dict[str, Any]
_STRICT = json.JSONEncoder(allow_nan=False)


class EventLog:
    def __init__(self, path: Path, length: int = 0) -> None:
        """Rolls the log back to `length` bytes, which is where a checkpoint left it."""
        self._path = path
        found = path.stat().st_size if path.exists() else 0
        require(found >= length, f"{path} is shorter than at the last checkpoint. Restore it from a backup.")
        with writing(path):
            self._file = open(path, "ab")  # noqa: SIM115
            self._file.truncate(length)
            self._file.seek(length)

    def write(self, records: Iterable[Record]) -> None:
        with writing(self._path):
            self._file.writelines(_encoded(record).encode() + b"\n" for record in records)
            self._file.flush()

    def sync(self) -> int:
        """Makes the log durable, and gives its length."""
        with writing(self._path):
            os.fsync(self._file.fileno())
        return self._file.tell()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `write` has already reported it
            self._file.close()


def read_events(path: Path) -> Iterator[Record]:
    with open(path, "rb") as file:
        for line in file:
            if line.endswith(b"\n"):  # a crash can leave half a line
                yield json.loads(line)


def _encoded(record: Record) -> str:
    try:
        return _STRICT.encode(record)
    except ValueError:  # rare, and looking for such numbers first would cost more than the encoding
        return _STRICT.encode(finite(record))


def finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    return [finite(item) for item in value] if isinstance(value, list | tuple) else value

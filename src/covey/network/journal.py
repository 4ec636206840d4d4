"""What the server has done since its last checkpoint, made durable before any site hears of it.

The core is deterministic, so replaying the entries on the checkpoint restores it exactly. A reply's bytes are
a file of their own, which its entry names by task.
"""

import json
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from covey.errors import InputError
from covey.runs.files import sync, writing

Entry = dict[str, Any]


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.number = self.spooled_bytes = 0
        self._tasks: list[int] = []
        self.empty = True
        with writing(folder):
            folder.mkdir(exist_ok=True)

    def open(self, number: int) -> list[Entry]:
        """Gives the entries that follow that checkpoint, and clears away all else."""
        self.number = number
        written = self._path.read_bytes() if self._path.exists() else b""
        whole = written[: written.rfind(b"\n") + 1]  # a crash can leave half a line, which nobody heard of
        try:
            entries: list[Entry] = [json.loads(line) for line in whole.splitlines()]
        except ValueError as error:
            raise InputError(f"{self._path} is damaged ({error}). Restore it from a backup.") from error
        with writing(self._path), open(self._path, "ab") as file:
            file.truncate(len(whole))
        sync(self._folder)
        for entry in entries:
            self._count(entry)
        for path in set(self._folder.iterdir()) - {self._path, *map(self.reply_path, self._tasks)}:
            path.unlink()
        return entries

    def append(self, entry: Entry) -> None:
        with writing(self._path), open(self._path, "ab") as file:
            file.write(json.dumps(entry).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._count(entry)

    def turn_over(self) -> None:
        """Once a checkpoint that names the next number is safe."""
        old = [self._path, *map(self.reply_path, self._tasks)]
        self.number, self.spooled_bytes, self._tasks, self.empty = self.number + 1, 0, [], True
        with writing(self._path):
            self._path.touch()
        sync(self._folder)
        for path in old:
            with suppress(OSError):  # Windows keeps a mapped file; `open` clears it away
                path.unlink()

    def reply_path(self, task: int) -> Path:
        return self._folder / f"{task}.reply"

    def beside(self, name: str) -> Path:
        """A place for what must outlast a checkpoint."""
        return self._folder.with_name(name)

    def discard(self, task: int) -> None:
        """An upload that never became an entry."""
        if task not in self._tasks:
            with suppress(OSError):
                self.reply_path(task).unlink()

    @contextmanager
    def reply(self, task: int) -> Iterator[memoryview]:
        """Mapped, and afterwards out of memory until it is touched again, however long the core holds it."""
        try:
            with open(self.reply_path(task), "rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{self.reply_path(task)} is missing or empty. Restore it from a backup."
            ) from error
        yield memoryview(mapped)
        if hasattr(mmap, "MADV_DONTNEED"):
            mapped.madvise(mmap.MADV_DONTNEED)

    @property
    def _path(self) -> Path:
        return self._folder / f"{self.number}.jsonl"

    def _count(self, entry: Entry) -> None:
        self.empty = False
        if entry["kind"] == "reply":
            self._tasks.append(entry["task"])
            self.spooled_bytes += entry["length"]

"""Takes a run's folder for this process, and finds where a stopped run left off."""

import re
from contextlib import ExitStack
from typing import Any

from covey.errors import require
from covey.runs.configuration import to_toml
from covey.runs.files import write_atomically
from covey.runs.folder import RunFolder
from covey.runs.settings import Settings
from covey.runs.trees import load_tree


def reserve(stack: ExitStack, folder: RunFolder | None, resuming: bool) -> None:
    """Fails early if the folder is taken."""
    if folder and resuming:
        stack.enter_context(folder.locked())
    elif folder:
        folder.require_unused()


def occupy(stack: ExitStack, folder: RunFolder | None, resuming: bool, algorithm: str) -> RunFolder:
    folder = folder or RunFolder.unnamed(algorithm if re.fullmatch(r"[\w+-]+", algorithm) else "run")
    if not resuming:
        folder.create()
        stack.enter_context(folder.locked())
        folder.require_unused()
    return folder


def write_config(folder: RunFolder, settings: Settings) -> None:
    write_atomically(folder.config, to_toml(settings).encode())


def last_checkpoint(folder: RunFolder | None, settings: Settings) -> dict[str, Any]:
    saved: dict[str, Any] = load_tree(folder.checkpoint) if folder and folder.checkpoint.exists() else {}
    done = saved["driver"]["server"]["rounds"] if saved else 0
    require(done <= (settings.rounds or done), f"The run has already done {done} rounds. Raise --rounds.")
    return saved

"""Starts what is to watch a run, and ends it with the run."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from covey.watching.callback import CallbackThread
from covey.watching.follower import stamp
from covey.watching.sidecar import Sidecar

CATCH_UP_SECONDS = 15.0
INTERRUPTED_SECONDS = 3.0
_ANNOUNCE_SECONDS = 5.0


@contextmanager
def watch(
    folder: Path,
    *,
    dashboard: str | None,
    tensorboard: str | None,
    mlflow: str | None,
    callback: Callable[[dict[str, Any]], object] | None,
    say: Callable[[str], None],
) -> Iterator[None]:
    """To be entered before the run touches its log. `say` is also called from other threads."""
    watchers: list[Sidecar | CallbackThread] = []
    outcome, patience = "failed", CATCH_UP_SECONDS
    try:
        job = {"folder": str(folder.absolute()), "stale": stamp(folder / "events.jsonl")}
        for kind, target in (("tensorboard", tensorboard), ("mlflow", mlflow)):
            if target is not None:
                watchers.append(Sidecar(kind, job | {"target": target}, say))
        if callback is not None:
            watchers.append(CallbackThread(folder, callback, say))
        if dashboard is not None:
            watchers.append(server := Sidecar("dashboard", job | {"target": dashboard}, say))
            server.spoke.wait(_ANNOUNCE_SECONDS)
        yield
        outcome = "finished"
    except KeyboardInterrupt:
        outcome, patience = "stopped", INTERRUPTED_SECONDS
        raise
    finally:
        deadline = time.monotonic() + patience
        try:
            for watcher in watchers:
                watcher.end(outcome)
            for watcher in watchers:
                if not watcher.wait(max(deadline - time.monotonic(), 0)):
                    say(f"{watcher.name} did not catch up in {patience:g} s. The event log is complete.")
        finally:
            for watcher in watchers:
                watcher.abandon()

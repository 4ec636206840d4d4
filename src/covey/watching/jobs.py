"""What runs inside a sidecar process."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from covey.errors import CoveyError, describe
from covey.reports.escaping import without_passwords
from covey.watching.follower import Stamp, follow
from covey.watching.sidecar import NAMES

Say = Callable[[str], None]

_ORPHAN_SECONDS = 20.0


class Ending(threading.Event):
    """Set when the run says how it ended, or when it dies and its pipe closes."""

    outcome = "stopped"

    def listen(self) -> None:
        self.outcome = sys.stdin.readline().strip() or self.outcome
        self.set()
        time.sleep(_ORPHAN_SECONDS)  # a run that was killed cannot end a tracker that hangs
        os._exit(1)


def _serve(folder: Path, listen: str, ending: Ending, say: Say) -> None:
    from covey.watching.library import Library
    from covey.watching.server import DashboardServer

    server = DashboardServer(Library(folder, is_run=True), listen)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    say(server.announcement)
    ending.wait()
    server.linger()


def _track(kind: str, folder: Path, target: str, stale: Stamp, ending: Ending, say: Say) -> None:
    from covey.runs.folder import RunFolder
    from covey.watching.trackers import open_tracker
    from covey.watching.trackers.scalars import Scalars

    run, scalars = RunFolder(folder), Scalars()
    tracker = open_tracker(kind, run, target, resumed=bool(stale), say=say)
    # From the log's start even on a resume, which fills in whatever the tracker missed before.
    for events in follow(run.events, 0, stale, ending):
        tracker.write([scalar for event in events for scalar in scalars.of(event)])
    tracker.close(ending.outcome)


def main() -> None:
    # Libraries print too, and only Covey's own lines are for the user.
    output = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace", buffering=1)
    os.dup2(2, 1)
    job, ending = json.loads(sys.stdin.readline()), Ending()
    threading.Thread(target=ending.listen, daemon=True).start()
    kind, folder = job["kind"], Path(job["folder"])

    def say(line: str) -> None:
        output.write(without_passwords(line) + "\n")

    try:
        if kind == "dashboard":
            _serve(folder, job["target"], ending, say)
        else:
            _track(kind, folder, job["target"], tuple(job["stale"]), ending, say)
    except Exception as error:
        cause = str(error) if isinstance(error, CoveyError) else describe(error)
        say(f"{NAMES[kind]} has stopped, and training is not affected. {cause[:500]}")
    os._exit(0)  # without waiting for the libraries' threads


if __name__ == "__main__":
    main()

"""A worker process: reads its set-up and then jobs from standard input, and answers on standard output."""

import importlib
import os
import pickle
import queue
import sys
import threading
from functools import partial
from typing import IO, Any

from covey.errors import describe
from covey.simulation.engines import transport
from covey.simulation.engines.arena import Arena
from covey.simulation.engines.bench import Answer, Bench


def main(inbound: str, outbound: str, device: str, preload: str) -> None:
    inbox, answers = open_pipes()
    importlib.import_module(preload)  # while the coordinator is still busy with the same import
    theirs, ours = Arena.open(inbound), Arena.open(outbound)

    def unpack(message: bytes) -> Any:
        return transport.loads(message, theirs.read)[0]

    bench = Bench(partial(unpack, inbox.get()), device)
    while True:
        freed, job = pickle.loads(inbox.get())
        for place in freed:
            ours.free(place)
        try:
            answer = transport.dumps(bench.answer(partial(unpack, job)), ours.put)
        except Exception as error:
            answer = transport.dumps(Answer(failure=describe(error)), ours.put)
        transport.send(answers, answer)


def open_pipes() -> tuple["queue.SimpleQueue[bytes]", IO[bytes]]:
    """The messages that come in, and the way out. Both are out of reach of a model that prints or reads."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    return inbox, answers


def _listen(requests: IO[bytes], inbox: "queue.SimpleQueue[bytes]") -> None:
    for message in transport.receive_all(requests):
        inbox.put(message)
    os._exit(0)  # the coordinator is gone, perhaps killed, so stop even in the middle of a job

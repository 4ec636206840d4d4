"""Two network namespaces of the test's own, joined by a link that delays and drops packets.

The link is a pair of TUN devices with this process between them, because many kernels lack netem.
"""

import fcntl
import heapq
import itertools
import os
import random
import select
import struct
import subprocess
import threading
import time

_TUNSETIFF, _TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001
_numbers = itertools.count()

SERVER, SITE = "10.77.0.1", "10.77.0.2"


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Tunnel:
    def __init__(self, delay, loss):
        self.delay, self.loss, self.dropped, self._open = delay, loss, 0, True
        self.spaces = [f"covey{os.getpid()}n{next(_numbers)}" for _ in range(2)]
        self._ends = [
            self._end(space, address) for space, address in zip(self.spaces, (SERVER, SITE), strict=True)
        ]
        self._relay = threading.Thread(target=self._carry, daemon=True)
        self._relay.start()

    def inside(self, end):
        return ["ip", "netns", "exec", self.spaces[end]]

    def close(self):
        self._open = False
        self._relay.join()
        for end, space in zip(self._ends, self.spaces, strict=True):
            os.close(end)
            ip("netns", "del", space)

    def _end(self, space, address):
        descriptor = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", space.encode(), _TUN_WITHOUT_HEADERS))
        ip("netns", "add", space)
        ip("link", "set", space, "netns", space)
        ip("-n", space, "address", "add", f"{address}/24", "dev", space)
        ip("-n", space, "link", "set", space, "up")
        return descriptor

    def _carry(self):
        rng, flying = random.Random(0), []
        while self._open:
            pause = max(flying[0][0] - time.monotonic(), 0) if flying else 0.05
            for end in select.select(self._ends, [], [], pause)[0]:
                packet = os.read(end, 2048)
                if rng.random() < self.loss:
                    self.dropped += 1
                else:
                    heapq.heappush(
                        flying, (time.monotonic() + self.delay, self._ends[end == self._ends[0]], packet)
                    )
            while flying and flying[0][0] <= time.monotonic():
                os.write(*heapq.heappop(flying)[1:])

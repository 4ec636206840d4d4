"""Sites behind real, rate-limited links on this machine. It needs root, for network namespaces."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rigs import Rig


@contextmanager
def limited_links(rates: list[tuple[str, str]]) -> Iterator[list[str]]:
    """The server's namespace, and then one for each site's rates down and up, as `tc` spells them."""
    spaces = [f"covey{os.getpid()}s{number}" for number in range(len(rates) + 1)]
    with ExitStack() as stack:
        for space in spaces:
            subprocess.run(["ip", "netns", "add", space], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "del", space])
        for number, (space, (down, up)) in enumerate(zip(spaces[1:], rates, strict=True)):
            _inside(spaces[0], f"ip link add to{number} type veth peer name up0 netns {space}")
            ends = ((spaces[0], f"to{number}", down), (space, "up0", up))
            for host, (place, device, rate) in enumerate(ends, 1):
                _inside(place, f"ip address add 10.78.{number}.{host}/24 dev {device}")
                _inside(place, f"ip link set {device} up")
                _inside(place, f"tc qdisc add dev {device} root tbf rate {rate} burst 8k latency 400ms")
        yield spaces


def run_across(spaces: list[str], folder: Path, data: Path, names: list[str], **settings: object) -> Rig:
    enter = [("ip", "netns", "exec", space) for space in spaces]
    with Rig(folder) as rig:
        places = {"listen": "0.0.0.0:7461", "address": "10.78.0.1:7461"}
        server = rig.serve(enter[0], **settings | places | {"data": data, "clients": len(names)})
        sites = [
            rig.join(name, data, "--address", f"10.78.{number}.1:7461", prefix=enter[number + 1])
            for number, name in enumerate(names)
        ]
        rig.finish(server, *sites)
    return rig


def _inside(space: str, command: str) -> None:
    subprocess.run(["ip", "netns", "exec", space, *command.split()], check=True)

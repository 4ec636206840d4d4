"""The sites that belong to a run, and which of them can be given work."""

import math
from dataclasses import dataclass

from covey.network.protocol import Profile


@dataclass(frozen=True)
class Member:
    name: str
    instance: str
    examples: int  # 0 once it is revoked
    memory: float  # bytes
    framework: str

    @classmethod
    def of(cls, name: str, profile: Profile, memory_mb: float | None) -> "Member":
        return cls(
            name,
            profile.instance,
            profile.examples,
            (profile.memory_mb or memory_mb or math.inf) * 1e6,
            profile.framework,
        )


class Attendance:
    """A site that has left is expected back for a while. It keeps its task, and may get one."""

    def __init__(self) -> None:
        self.present: set[str] = set()
        self._expected: dict[str, float] = {}

    def arrive(self, name: str) -> None:
        self.present.add(name)
        self._expected.pop(name, None)

    def expect(self, name: str, until: float) -> None:
        self.present.discard(name)
        self._expected[name] = until

    def reachable(self, name: str, now: float) -> bool:
        return name in self.present or now < self._expected.get(name, -math.inf)

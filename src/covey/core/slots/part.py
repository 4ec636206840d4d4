"""What all parts share: a say in whether a plan makes sense."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from covey.errors import InputError

if TYPE_CHECKING:
    from covey.core.plan import Plan


class Incompatible(InputError):
    """Two parts, or their names, that make no sense together. `reason` ends with a remedy."""

    def __init__(self, first: object, second: object, reason: str) -> None:
        super().__init__(first, second, reason)
        self.reason = reason

    def __str__(self) -> str:
        first, second = (part if isinstance(part, str) else type(part).__name__ for part in self.args[:2])
        return f"{first} cannot be combined with {second}. {self.reason}"


@dataclass(frozen=True)
class Part:
    def check(self, plan: "Plan") -> None:
        """Raises Incompatible if the part makes no sense beside the plan's others."""

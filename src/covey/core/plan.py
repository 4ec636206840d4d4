"""An algorithm as an immutable choice of parts."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args

from covey.core import messages
from covey.core.local import Local
from covey.core.schema import Schema
from covey.core.slots.codec import Codec, Raw
from covey.core.slots.merge import Mean, Merge
from covey.core.slots.optimizer import Optimizer, Sgd
from covey.core.slots.rule import Rule, SideData
from covey.core.slots.schedule import Schedule
from covey.core.slots.stage import Stage
from covey.core.slots.view import Full, View
from covey.errors import require, unknown

Weighting = Literal["examples", "uniform"]


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    local: Local = field(default_factory=Local)
    _: KW_ONLY
    view: View = field(default_factory=Full)
    rules: Sequence[Rule] = ()
    downlink: Codec = field(default_factory=Raw)
    uplink: Codec = field(default_factory=Raw)
    merge: Merge = field(default_factory=Mean)
    optimizer: Optimizer = field(default_factory=Sgd)
    weighting: Weighting = "examples"
    stages: Sequence[Stage] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "rules", tuple(self.rules))
        object.__setattr__(self, "stages", tuple(self.stages))
        for slot, kind in _SLOTS.items():
            part = getattr(self, slot)
            require(isinstance(part, kind), f"A plan's {slot} must be a {kind.__name__}, not {part!r}.")
        names = list(messages.RESERVED)
        for slot, kind in (("rules", Rule), ("stages", Stage)):
            for part in getattr(self, slot):
                require(isinstance(part, kind), f"A plan's {slot} must be {kind.__name__}s, not {part!r}.")
                require(part.name not in names, f"The name {part.name!r} is taken. Use each part once.")
                names.append(part.name)
        for rule in self.rules:
            rule.check(self.local)
        if self.weighting not in get_args(Weighting):
            raise unknown("weighting", self.weighting, get_args(Weighting))

    @property
    def summable(self) -> bool:
        """Whether a block of replies may be added up before it reaches the server."""
        return self.schedule.waits_for_all and self.merge.linear

    def side_data(self, schema: Schema) -> dict[str, SideData]:
        return {rule.name: side for rule in self.rules if (side := rule.side_data(schema))}


_SLOTS: dict[str, type] = {
    "schedule": Schedule,
    "local": Local,
    "view": View,
    "downlink": Codec,
    "uplink": Codec,
    "merge": Merge,
    "optimizer": Optimizer,
}

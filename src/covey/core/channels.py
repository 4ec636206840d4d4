"""Which entries of a model's tensors must be cut together, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from covey.core.examples import Array


@dataclass(frozen=True, eq=False)
class Member:
    """Row u of `positions` lists the indices along this tensor's axis that belong to unit u."""

    tensor: str
    axis: int
    positions: Array
    reads: bool = False  # whether the channels are this weight's inputs
    pools: bool = False  # whether this is the scale of a norm whose statistics span several units


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    """Channels that one layer makes, or that several make and add up, with every tensor that they touch.

    A unit is the least that can be dropped: one channel, or several where a grouped convolution or group
    normalisation ties them together.
    """

    makers: tuple[str, ...]  # the layers' names
    members: tuple[Member, ...]

    @property
    def name(self) -> str:
        return self.makers[0]

    @property
    def units(self) -> int:
        return len(self.members[0].positions)


@dataclass(frozen=True)
class ChannelMap:
    groups: tuple[ChannelGroup, ...] = ()
    whole: Mapping[str, str] = field(default_factory=dict)  # layers that cannot be cut, with the reason

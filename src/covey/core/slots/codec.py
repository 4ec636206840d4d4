"""Codecs decide how values travel."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from covey.core.examples import Array
from covey.core.messages import InvalidMessage, Payload
from covey.core.schema import Shape
from covey.core.slots.part import Part


@dataclass(frozen=True)
class Codec(Part, ABC):
    """Both ends know the codec from the plan, so a payload never names it."""

    lossless: ClassVar[bool] = False

    @property
    def dense(self) -> "Codec":
        """For values that must all arrive. Only a codec that leaves some out gives another than itself."""
        return self

    @abstractmethod
    def encode(self, values: Array, dtype: np.dtype[Any], seed: int) -> Payload:
        """`dtype` is the model's own type for this tensor; `values` may be wider."""

    @abstractmethod
    def decode(self, payload: Payload, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Raises InvalidMessage unless the payload describes a tensor of this shape."""


@dataclass(frozen=True)
class Raw(Codec):
    """Values in the model's own type."""

    lossless = True

    def encode(self, values: Array, dtype: np.dtype[Any], seed: int) -> Payload:
        return (np.asarray(values, dtype),)

    def decode(self, payload: Payload, shape: Shape, dtype: np.dtype[Any]) -> Array:
        expect(payload, (shape, dtype))
        return payload[0]


def expect(payload: Payload, *layout: tuple[Shape, Any]) -> None:
    """Raises InvalidMessage unless the payload's arrays have exactly these shapes and types."""
    found = [(array.shape, array.dtype) for array in payload]
    wanted = [(shape, np.dtype(dtype)) for shape, dtype in layout]
    if found != wanted:
        found_text, wanted_text = (", ".join(f"{d} {s}" for s, d in arrays) for arrays in (found, wanted))
        raise InvalidMessage(f"is {found_text or 'empty'}, where {wanted_text} is expected")

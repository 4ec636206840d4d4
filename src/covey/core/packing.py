"""Puts named tensors through a codec, and checks them on the way out."""

from collections.abc import Sequence

import numpy as np

from covey.core import seeds
from covey.core.messages import Fields, InvalidMessage, NotFinite, Payload
from covey.core.schema import Schema, Tensors
from covey.core.slots.codec import Codec, Raw
from covey.core.slots.view import Projection

RAW = Raw()

_LARGEST = 1e18


def pack(codec: Codec, schema: Schema, tensors: Tensors, seed: int = 0) -> dict[str, Payload]:
    return {
        name: codec.encode(values, schema[name].dtype, seeds.derive(seed, name))
        for name, values in tensors.items()
    }


def unpack(codec: Codec, projection: Projection, fields: Fields, field: str, names: Sequence[str]) -> Tensors:
    """The field's tensors in their working types. It must hold exactly `names`, in any order."""
    payloads = fields.get(field, {})
    if missing := [name for name in names if name not in payloads]:
        raise InvalidMessage(f"{field} lacks {missing[0]}")
    if len(payloads) > len(names):
        raise InvalidMessage(f"{field} has the unknown tensor {min(set(payloads) - set(names))!r}")
    tensors = {}
    for name in names:
        spec = projection.schema[name]
        try:
            values = codec.decode(payloads[name], projection.shape(name), spec.dtype)
        except InvalidMessage as problem:
            raise InvalidMessage(f"{field} of {name} {problem}") from None
        tensors[name] = np.asarray(values, spec.working_dtype)
    return tensors


def require_finite(field: str, tensors: Tensors) -> Tensors:
    for name, values in tensors.items():
        if not np.isfinite(values).all():
            raise NotFinite(f"{field} of {name} holds NaN or infinity")
    return tensors


def require_bounded(field: str, tensors: Tensors) -> Tensors:
    """Small enough that no weighted sum or square of a step's replies can overflow."""
    for name, values in tensors.items():
        if np.vdot(values, values) < _LARGEST**2:  # one quick pass settles nearly every case
            continue
        if not (values.min(initial=0) > -_LARGEST and values.max(initial=0) < _LARGEST):
            require_finite(field, {name: values})
            raise NotFinite(f"{field} of {name} holds values beyond {_LARGEST:g}")
    return tensors


def plain(arrays: Tensors) -> dict[str, Payload]:
    """A field of arrays that are not the model's tensors."""
    return {name: (array,) for name, array in arrays.items()}


def from_plain(fields: Fields, field: str) -> Tensors:
    payloads = fields.get(field, {})
    if any(len(payload) != 1 for payload in payloads.values()):
        raise InvalidMessage(f"{field} is not a set of plain arrays")
    return {name: payload[0] for name, payload in payloads.items()}


def present(fields: Fields) -> Fields:
    """Without the empty fields, which need not travel."""
    return {field: payloads for field, payloads in fields.items() if payloads}

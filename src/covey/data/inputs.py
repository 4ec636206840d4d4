"""Checking inputs, and giving images one layout."""

from collections.abc import Sequence

import numpy as np

from covey.core.examples import Array
from covey.data.raw import Part
from covey.errors import InputError

_VALUES_PER_CHUNK = 2**22


def checked_inputs(parts: Sequence[Part]) -> list[Array]:
    """Each part's inputs, all of one shape and type."""
    arrays = [_converted(part) for part in parts]
    first = arrays[0]
    for part, x in zip(parts, arrays, strict=True):
        if x.shape[1:] != first.shape[1:]:
            raise InputError(
                f"Examples have shape {x.shape[1:]} in {part.origin} but {first.shape[1:]} in "
                f"{parts[0].origin}. Give every example the same shape."
            )
        if (x.dtype == np.uint8) != (first.dtype == np.uint8):
            raise InputError(
                f"Inputs are {x.dtype} in {part.origin} but {first.dtype} in {parts[0].origin}, and only "
                "uint8 is scaled to [0, 1]. Store them all with the same type."
            )
    common = np.result_type(*{x.dtype for x in arrays})
    return [x.astype(common, copy=False) for x in arrays]


def require_finite(values: Array, what: str, origin: str) -> None:
    step = max(1, _VALUES_PER_CHUNK // values[0].size)
    for start in range(0, len(values), step):
        finite = np.isfinite(values[start : start + step])
        if not finite.all():
            row = start + int(np.argmin(finite.reshape(len(finite), -1).all(axis=1)))
            raise InputError(
                f"The {what} of {origin} have NaN or infinity in row {row} (counting from 0). "
                "Fill in or remove such rows."
            )


def _converted(part: Part) -> Array:
    x = part.x[:, None] if part.x.ndim == 1 else part.x
    if x.dtype.kind not in "biuf":
        raise InputError(f"The inputs of {part.origin} are {x.dtype}, not real numbers. Encode them as such.")
    if not x.size:
        raise InputError(f"The inputs of {part.origin} have shape {x.shape}. Give each example a value.")
    if x.dtype == np.uint8:
        return _channels_first(x)
    if x.dtype.kind != "f":
        return x.astype(np.float32 if x.dtype.kind == "b" else np.int64, copy=False)
    # Tensor libraries take neither a foreign byte order nor extended precision.
    x = x.astype(f"=f{min(x.dtype.itemsize, 8)}", copy=False)
    require_finite(x, "inputs", part.origin)
    return x


def _channels_first(x: Array) -> Array:
    if x.ndim == 3:
        return x[:, None]
    if x.ndim == 4 and x.shape[1] not in (1, 3) and x.shape[3] <= 4 and x.shape[3] < x.shape[1]:
        return x.transpose(0, 3, 1, 2)
    return x

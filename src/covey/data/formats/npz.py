"""NumPy's .npz, with arrays `x` and `y`."""

import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from covey.core.examples import Array
from covey.data.naming import listed
from covey.data.raw import Part, reading
from covey.errors import InputError


def read(path: Path, label: str | None) -> Part:
    target = label or "y"
    with reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        names = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
        for needed in ("x", target):
            if needed not in names:
                raise InputError(
                    f"{path} has no array {needed!r}; it has {listed(names, limit=12) or 'none'}. Save it "
                    "with numpy.savez(path, x=inputs, y=labels), or name the labels' array with --label."
                )
        x, y = _array(archive, "x"), _array(archive, target)
        columns = {}
        for name in names:
            if name not in ("x", target):
                # An array that cannot be read safely is no column, and no reason to refuse the rest.
                with suppress(InputError):
                    column = _array(archive, name)
                    if column.shape in (x.shape[:1], (*x.shape[:1], 1)):
                        columns[name] = _as_column(column.reshape(-1))
    return Part(str(path), x, y, columns=columns)


def _array(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(f"{name}.npy") as member:
        try:
            return np.lib.format.read_array(member, allow_pickle=False)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise InputError(
                f"The array {name!r} in {archive.filename} holds pickled Python objects, which could run "
                "code. Save it as numbers or text, with .astype('float32') or .astype(str)."
            ) from error


def _as_column(values: Array) -> Array:
    if values.dtype.kind in "biuf":
        return values
    is_bytes = values.dtype.kind == "S"
    return np.char.strip(np.char.decode(values, "utf-8", "replace") if is_bytes else values.astype(str))

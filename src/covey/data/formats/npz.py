"""NumPy's .npz, with arrays `x` and `y`."""

import shutil
import struct
import zipfile
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import numpy as np

from covey.core.examples import Array, Inputs
from covey.data.cache import derived
from covey.data.formats import npy
from covey.data.naming import listed
from covey.data.progress import progress
from covey.data.raw import Part, reading
from covey.data.room import Room
from covey.errors import InputError, require

_LOCAL_HEADER = struct.Struct(
    "<26xHH"
)  # of a zip's member; it ends with the lengths of the two fields that follow
_CHUNK_BYTES = 1 << 22
_BYTES_WORTH_A_LINE = 100e6


def read(path: Path, label: str | None, room: Room) -> Part:
    target = label or "y"
    with reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        names = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
        for needed in ("x", target):
            if needed not in names:
                raise InputError(
                    f"{path} has no array {needed!r}; it has {listed(names, limit=12) or 'none'}. Save it "
                    "with numpy.savez(path, x=inputs, y=labels), or name the labels' array with --label."
                )
        x, y = _inputs(path, archive, room), _array(archive, target)
        columns = {}
        for name in names:
            if name not in ("x", target):
                header = _header(archive, name)
                # An array that cannot be read safely is no column, and no reason to refuse the rest.
                if header.shape in (x.shape[:1], (*x.shape[:1], 1)) and not header.dtype.hasobject:
                    columns[name] = _as_column(_array(archive, name).reshape(-1))
    return Part(str(path), x, y, columns=columns)


def read_inputs(path: Path, room: Room) -> Inputs:
    with reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        require("x.npy" in archive.namelist(), f"{path} has no array 'x'. Use numpy.savez(path, x=inputs).")
        return _inputs(path, archive, room)


def _inputs(path: Path, archive: zipfile.ZipFile, room: Room) -> Inputs:
    header, entry = _header(archive, "x"), archive.getinfo("x.npy")
    if header.dtype.hasobject or not header.shape or room.claim(header.nbytes):
        return _array(archive, "x")
    if entry.file_size < header.length + header.nbytes:
        raise ValueError("x has fewer values than its shape needs")
    if entry.compress_type != zipfile.ZIP_STORED:
        return npy.mapped(derived(path, "x", lambda file: _unpack(archive, entry, file)))
    with archive.open(entry) as member:
        while member.read(_CHUNK_BYTES):  # the archive compares its checksum at the end
            pass
    with path.open("rb") as file:
        file.seek(entry.header_offset)
        fields = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    return npy.mapped(path, entry.header_offset + _LOCAL_HEADER.size + fields)


def _unpack(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, file: IO[bytes]) -> None:
    shown = (
        progress(f"Unpacking {archive.filename}") if entry.file_size >= _BYTES_WORTH_A_LINE else nullcontext()
    )
    with shown, archive.open(entry) as member:
        shutil.copyfileobj(member, file, _CHUNK_BYTES)


def _header(archive: zipfile.ZipFile, name: str) -> npy.Header:
    with archive.open(f"{name}.npy") as member:
        return npy.read_header(member)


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

"""Parquet in the Hugging Face image layout: a column of encoded images, and one of labels."""

import io
import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from covey.core.examples import Array
from covey.data.naming import listed
from covey.data.progress import progress
from covey.data.raw import Part, reading
from covey.errors import InputError, unknown

_USUAL_LABELS = ("label", "labels", "fine_label", "y")
# Pillow hands some other formats to outside programs.
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_GREY_MODES = ("1", "L", "LA")
_IMAGES_PER_STEP = 1000
_IMAGES_WORTH_A_BAR = 5000


def read(path: Path, label: str | None) -> Part:
    import pyarrow.parquet

    with reading(path, "Parquet"), path.open("rb") as file:
        table = pyarrow.parquet.ParquetFile(file).read()
        images = _image_column(path, table.schema)
        class_names = _class_names(table.schema)
        columns = {
            name: values for name in table.column_names if (values := _scalars(table[name])) is not None
        }
        target = _label_column(path, label, list(columns), list(class_names))
        if table[target].null_count:
            row = table[target].is_null().to_pylist().index(True)
            raise InputError(f"{path} has no {target!r} in row {row}. Fill in or remove such rows.")
        labels = columns.pop(target)
        return Part(str(path), _decode(path, table[images]), labels, class_names.get(target), columns)


def _image_column(path: Path, schema: Any) -> str:
    from pyarrow import types

    def holds_images(kind: Any) -> bool:
        if types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return bool(types.is_binary(kind) or types.is_large_binary(kind))

    found = [str(field.name) for field in schema if holds_images(field.type)]
    if len(found) != 1:
        raise InputError(
            f"{path} needs exactly one column of encoded images, and has {len(found)} among "
            f"{listed(schema.names, limit=12)}. Keep one such column, or save the data as an .npz file."
        )
    return found[0]


def _class_names(schema: Any) -> dict[str, tuple[str, ...]]:
    stored = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = stored.get("info", {}).get("features") or {}
    return {
        column: tuple(map(str, feature["names"]))
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def _label_column(path: Path, label: str | None, columns: list[str], with_classes: list[str]) -> str:
    if label in columns:
        return str(label)
    if not columns:
        raise InputError(f"{path} has no column of labels. Add one named 'label'.")
    if label is not None:
        raise InputError(f"{path}: {unknown('label column', label, columns)}")
    candidates = [name for name in _USUAL_LABELS if name in columns][:1]
    candidates = candidates or [name for name in with_classes if name in columns]
    if len(candidates) != 1:
        raise InputError(
            f"Cannot tell which column of {path} to predict. Give --label one of {listed(columns)}."
        )
    return candidates[0]


def _scalars(column: Any) -> Array | None:
    """A column of numbers or text, where a missing value is NaN or empty. None for any other column."""
    from pyarrow import types

    kind = column.type.value_type if types.is_dictionary(column.type) else column.type
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return np.array([np.nan if value is None else value for value in column.to_pylist()])
    if types.is_string(kind) or types.is_large_string(kind) or types.is_date(kind):
        return np.array(["" if value is None else str(value).strip() for value in column.to_pylist()], str)
    return None


def _decode(path: Path, column: Any) -> Array:
    """(count, channels, height, width), with three channels if any image has colour."""
    count = len(column)
    images = np.empty((0, 1, 0, 0), np.uint8)
    with progress(f"Decoding {path}") if count >= _IMAGES_WORTH_A_BAR else nullcontext() as report:
        for start in range(0, count, _IMAGES_PER_STEP):
            for row, cell in enumerate(column.slice(start, _IMAGES_PER_STEP).to_pylist(), start):
                pixels = _pixels(cell["bytes"] if isinstance(cell, dict) else cell, f"row {row} of {path}")
                if row == 0:
                    images = np.empty((count, *pixels.shape), np.uint8)
                if pixels.shape[1:] != images.shape[2:]:
                    raise InputError(
                        f"The image in row {row} of {path} has height and width {pixels.shape[1:]}, but the "
                        f"first has {images.shape[2:]}. Resize them all to one size."
                    )
                if len(pixels) > images.shape[1]:
                    images = images.repeat(len(pixels), axis=1)
                images[row] = pixels
            if report:
                report(start + _IMAGES_PER_STEP, count)
    return images


def _pixels(encoded: bytes | None, place: str) -> Array:
    from PIL import Image

    if not encoded:
        raise InputError(
            f"There are no image bytes in {place}. Embed the images in the file, not their paths."
        )
    with reading(place, "an image"), Image.open(io.BytesIO(encoded), formats=_IMAGE_FORMATS) as image:
        if image.mode.startswith(("I", "F")):
            raise InputError(f"The image in {place} has over 8 bits a pixel. Save floats in an .npz instead.")
        if image.mode in _GREY_MODES:
            return np.asarray(image.convert("L"))[None]
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB")).transpose(2, 0, 1)

"""The IDX files of MNIST and Fashion-MNIST, gzipped or not."""

import gzip
import math
import re
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from covey.core.examples import Array
from covey.data.raw import Part, RawData, Splits, reading, refuse_label
from covey.errors import InputError

# Some unpackers turn the last dash into a dot.
_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(\.gz)?")
_GZIP_MARK = b"\x1f\x8b"
_UNSIGNED_BYTES_MARK = b"\0\0\x08"


def find(files: Mapping[str, Path], label: str | None) -> RawData | None:
    found = {
        (match[1] == "train", match[2]): path
        for name, path in files.items()
        if (match := _NAME.fullmatch(name))
    }
    if not found:
        return None
    folder = next(iter(found.values())).parent
    refuse_label(label, folder)

    def split(is_train: bool) -> list[Part]:
        images, labels = found.get((is_train, "images")), found.get((is_train, "labels"))
        if images and labels:
            return [Part(f"{images} with {labels.name}", _read(images, 3), _read(labels, 1))]
        if not (is_train or images or labels):
            return []
        missing = f"{'train' if is_train else 't10k'}-{'labels-idx1' if images else 'images-idx3'}-ubyte"
        raise InputError(f"{folder} lacks {missing} (gzipped or not). Put it beside the other IDX files.")

    return RawData(str(folder), Splits(split(True), split(False)))


def _read(path: Path, dimensions: int) -> Array:
    with reading(path, "an IDX file"):
        content = path.read_bytes()
        # Browsers unpack a download and keep its name, so the content decides.
        if content.startswith(_GZIP_MARK):
            content = gzip.decompress(content)
        if content[:4] != _UNSIGNED_BYTES_MARK + bytes([dimensions]):
            raise ValueError(f"no header for {dimensions}-dimensional bytes")
        shape = struct.unpack_from(f">{dimensions}I", content, 4)
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
        if len(values) != math.prod(shape):
            raise ValueError(f"{len(values):,} values where the header promises {math.prod(shape):,}")
        return values.reshape(shape)

"""CIFAR-10 and CIFAR-100, in their binary and Python versions, archived or unpacked."""

import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from covey.core.examples import Array
from covey.data.formats.inert_pickle import read_dictionary
from covey.data.raw import Part, RawData, Splits, reading
from covey.errors import InputError, unknown

_IMAGE_SHAPE = (3, 32, 32)
_IMAGE_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class _Version:
    """`labels` maps each label, in a binary record's order, to the file with its class names."""

    archive: str
    train: tuple[str, ...]
    test: str
    labels: Mapping[str, str]

    @property
    def is_binary(self) -> bool:
        return self.test.endswith(".bin")

    @property
    def files(self) -> set[str]:
        return {*self.train, self.test, *self.labels.values()}


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_VERSIONS = (
    _Version(
        "cifar-10-binary",
        tuple(f"{batch}.bin" for batch in _BATCHES),
        "test_batch.bin",
        {"label": "batches.meta.txt"},
    ),
    _Version("cifar-10-python", _BATCHES, "test_batch", {"label": "batches.meta"}),
    _Version(
        "cifar-100-binary",
        ("train.bin",),
        "test.bin",
        {"coarse_label": "coarse_label_names.txt", "fine_label": "fine_label_names.txt"},
    ),
    _Version("cifar-100-python", ("train",), "test", {"coarse_label": "meta", "fine_label": "meta"}),
)


def find(files: Mapping[str, Path], label: str | None) -> RawData | None:
    for version in _VERSIONS:
        if present := [name for name in version.train if name in files]:
            contents = {}
            for name in version.files & files.keys():
                with reading(files[name], "a CIFAR file"):
                    contents[name] = files[name].read_bytes()
            return _read(version, files[present[0]].parent, contents, label)
    archives = [
        (version, files[name])
        for version in _VERSIONS
        for name in (f"{version.archive}.tar.gz", f"{version.archive}.tar")
        if name in files
    ]
    if not archives:
        return None
    version, archive = archives[0]
    if len({len(version.labels) for version, _ in archives}) > 1:
        raise InputError(f"{archive.parent} holds both CIFAR-10 and CIFAR-100. Give each its own folder.")
    return _read(version, archive, _members(archive, version.files), label)


def _members(path: Path, wanted: set[str]) -> dict[str, bytes]:
    contents = {}
    with reading(path, "a CIFAR archive"), tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in wanted and member.isfile() and (stream := archive.extractfile(member)):
                contents[name] = stream.read()
    return contents


def _read(version: _Version, origin: Path, contents: Mapping[str, bytes], label: str | None) -> RawData:
    target = [*version.labels][-1] if label in (None, "label") else str(label)
    if target not in version.labels:
        raise unknown("label column", target, version.labels)
    classes = None
    if (names_file := version.labels[target]) in contents:
        with reading(origin / names_file, "CIFAR's class names"):
            stored = contents[names_file]
            names = (
                stored.decode().split() if version.is_binary else read_dictionary(stored)[f"{target}_names"]
            )
            classes = tuple(map(str, names))

    def part(name: str) -> Part:
        if name not in contents:
            raise InputError(f"{origin} lacks {name}. Unpack or download {version.archive}.tar.gz again.")
        with reading(origin / name, "a CIFAR batch"):
            images, labels = _batch(version, contents[name])
        return Part(str(origin / name), images, labels.pop(target), classes, labels)

    return RawData(str(origin), Splits([part(name) for name in version.train], [part(version.test)]))


def _batch(version: _Version, content: bytes) -> tuple[Array, dict[str, Array]]:
    if version.is_binary:
        width = len(version.labels) + _IMAGE_BYTES
        if not content or len(content) % width:
            raise ValueError(f"{len(content):,} bytes are not a whole number of {width:,}-byte records")
        records = np.frombuffer(content, np.uint8).reshape(-1, width)
        pixels = records[:, len(version.labels) :]
        labels = {name: records[:, index].astype(np.int64) for index, name in enumerate(version.labels)}
    else:
        batch = read_dictionary(content)
        pixels = batch["data"]
        labels = {name: np.array(batch[f"{name}s"], np.int64) for name in version.labels}
    return pixels.reshape(len(pixels), *_IMAGE_SHAPE), labels

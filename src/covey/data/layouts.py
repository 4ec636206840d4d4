"""Recognising how a file or a folder holds its data."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from covey.data.formats import cifar, femnist, idx, npz, parquet
from covey.data.naming import listed, natural_key
from covey.data.raw import Part, RawData, Splits
from covey.data.room import Room
from covey.errors import InputError

_FILE_READERS: Mapping[str, Callable[[Path, str | None, Room], Part]] = {
    ".npz": npz.read,
    ".parquet": parquet.read,
}
# Each picks its own files out of those given, or returns None.
_PUBLISHED_FORMATS = (idx.find, cifar.find, femnist.find)
# Folders that an archive, or torchvision, puts around the files.
_WRAPPERS = re.compile(r"raw|(fashion)?mnist|cifar-10-batches-(bin|py)|cifar-100-(binary|python)", re.I)
_NOT_CLIENTS = ("all", "__macosx", "__pycache__")
_LAYOUTS = (
    "A data folder holds train.npz or train.parquet, or one folder with such a file per client, "
    "or the files of MNIST, CIFAR or FEMNIST."
)


def read_path(path: Path, label: str | None) -> RawData:
    if not path.is_dir():
        return _read_file(path, label)
    entries, room = visible_entries(path), Room()
    if _split_files(entries, "train"):
        raw = RawData(str(path), _read_splits(entries, label, room))
        unused = [
            folder.name for folder in _folders(entries) if _split_files(visible_entries(folder), "train")
        ]
        notice = f"{path} has a training file of its own, so the folders {listed(unused)} were not read."
        return replace(raw, notices=(notice,)) if unused else raw
    if folders := client_folders(path):
        clients = {folder.name: read_client(folder, label, room) for folder in folders}
        return RawData(str(path), _read_splits(entries, label, room), clients)
    if published := _read_published(entries, label):
        return published
    found = f"it holds {listed([entry.name for entry in entries])}" if entries else "it is empty"
    raise InputError(f"Found no training data in {path}: {found}. {_LAYOUTS}")


def client_folders(path: Path) -> list[Path]:
    """Empty for any other layout. No file is opened."""
    entries = visible_entries(path) if path.is_dir() else []
    if _split_files(entries, "train"):
        return []
    contents = {folder: visible_entries(folder) for folder in _folders(entries)}
    if not any(_split_files(inside, "train") for inside in contents.values()):
        return []
    for folder, inside in contents.items():
        if inside and not _split_files(inside, "train"):
            raise InputError(
                f"The client folder {folder} has no train.npz or train.parquet. "
                f"Add one, or move the folder out of {path}."
            )
    return list(contents)


def read_client(folder: Path, label: str | None, room: Room) -> Splits:
    """The folder's own files, and nothing from the folders inside it."""
    return _read_splits(visible_entries(folder), label, room)


def read_test_only(path: Path, label: str | None) -> RawData | None:
    """A folder with a test set and no training data, as a real server has."""
    entries = visible_entries(path) if path.is_dir() else []
    if _split_files(entries, "train") or not _split_files(entries, "test"):
        return None
    test = _read_split(entries, "test", label, Room())
    return RawData(str(path), Splits(test, test))


def visible_entries(folder: Path) -> list[Path]:
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}. Make it readable.") from error
    return sorted(entries, key=lambda entry: natural_key(entry.name))


def _folders(entries: Sequence[Path]) -> list[Path]:
    return [entry for entry in entries if entry.is_dir() and entry.name.lower() not in _NOT_CLIENTS]


def _read_file(path: Path, label: str | None) -> RawData:
    if reader := _FILE_READERS.get(path.suffix.lower()):
        return RawData(str(path), Splits([reader(path, label, Room())]))
    is_archive = ".tar" in path.suffixes
    if is_archive and (published := _read_published([path], label)):
        return published
    raise InputError(f"Cannot read {path}: give an .npz file, a .parquet file or a folder. {_LAYOUTS}")


def _read_published(entries: Sequence[Path], label: str | None, depth: int = 2) -> RawData | None:
    files = {entry.name: entry for entry in entries if entry.is_file()}
    for find in _PUBLISHED_FORMATS:
        if raw := find(files, label):
            return raw
    for entry in entries:
        is_wrapper = depth and _WRAPPERS.fullmatch(entry.name) and entry.is_dir()
        if is_wrapper and (raw := _read_published(visible_entries(entry), label, depth - 1)):
            return raw
    return None


def _split_files(entries: Sequence[Path], split: str) -> list[Path]:
    """`train.npz`, or the numbered shards that the Hugging Face hub cuts a split into."""
    stem = re.compile(rf"{split}(-\d+-of-\d+(-\w+)?)?", re.I)
    return [
        entry for entry in entries if entry.suffix.lower() in _FILE_READERS and stem.fullmatch(entry.stem)
    ]


def _read_splits(entries: Sequence[Path], label: str | None, room: Room) -> Splits:
    return Splits(_read_split(entries, "train", label, room), _read_split(entries, "test", label, room))


def _read_split(entries: Sequence[Path], split: str, label: str | None, room: Room) -> list[Part]:
    files = _split_files(entries, split)
    if not files:
        for entry in entries:
            if entry.stem.lower() == split and entry.suffix:
                raise InputError(f"Cannot read {entry}. Save it as {split}.npz or {split}.parquet.")
        return []
    shards = re.search(r"-of-(\d+)", files[0].stem, re.I)
    expected = int(shards[1]) if shards else 1
    if len(files) != expected:
        raise InputError(
            f"{files[0].parent} should hold {expected} {split} file{'s' * (expected > 1)}, but has "
            f"{listed([file.name for file in files])}. Keep exactly one complete copy."
        )
    return [_FILE_READERS[file.suffix.lower()](file, label, room) for file in files]

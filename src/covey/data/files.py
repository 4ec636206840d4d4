"""Reading one file of any supported kind."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from covey.data.formats import npz, parquet
from covey.data.options import Options
from covey.data.raw import Part
from covey.data.room import Room

if TYPE_CHECKING:
    from covey.data.tables.sheet import Sheet

_DELIMITED = (".csv", ".tsv")
SUFFIXES = (".npz", ".parquet", ".xlsx", *_DELIMITED)


def read_file(path: Path, options: Options, room: Room) -> Part:
    if is_table(path):
        return Part.of_sheet(read_sheet(path, options.label_names))
    read = npz.read if path.suffix.lower() == ".npz" else parquet.read
    return read(path, options.label, room)


def is_table(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in (".xlsx", ".txt", *_DELIMITED) or (suffix == ".parquet" and not parquet.has_images(path))


def read_sheet(path: Path, expected: Collection[str]) -> "Sheet":
    """The header is the row that has the `expected` headings. Each reader's library loads only now."""
    if path.suffix.lower() == ".parquet":
        return parquet.read_sheet(path)
    if path.suffix.lower() == ".xlsx":
        from covey.data.tables import workbook

        return workbook.read(path, expected)
    from covey.data.tables import delimited

    return delimited.read(path, expected)

"""A table as it was stored: headings, cells, and the number of each row as its owner sees it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covey.core.examples import Array
from covey.data import limits
from covey.data.naming import folded
from covey.errors import InputError, require, unknown

ROWS_SEARCHED = 100  # for the header
UNNAMED = "unnamed: {}"  # as pandas calls a column without a heading
_SPACES = " \t\n\r\xa0\u2009\u202f\u3000\u200b\ufeff"


@dataclass(frozen=True, eq=False)
class Sheet:
    """Columns go by their folded headings. Each is an Arrow array, of trimmed text unless it came typed."""

    origin: str
    headings: dict[str, str]
    cells: dict[str, Any]
    rows: Array
    counted_from_0: bool = False
    usual_point: bool = True  # whether 1.234 is a fraction, unless the file has decimal commas
    notices: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def key(self, name: str) -> str:
        if folded(name) not in self.cells:
            raise InputError(f"{self.origin}: {unknown('column', name, self.headings.values())}")
        return folded(name)

    def refusal(self, key: str, index: Any, cause: str) -> InputError:
        row = f"row {self.rows[index]}{' (counting from 0)' * self.counted_from_0}"
        return InputError(f"{self.origin}, {row}, column {self.headings[key]!r}: {cause}")


def require_size(origin: str, rows: int, columns: int) -> None:
    require(
        columns <= limits.COLUMNS,
        f"{origin} has {columns:,} columns, and the limit is {limits.COLUMNS:,}. Save it as an .npz file.",
    )
    require(
        rows * columns <= limits.CELLS,
        f"{origin} has over {limits.CELLS:,} cells, which is the limit. Save it as an .npz file.",
    )


def require_bytes(origin: str, size: int) -> None:
    require(
        size <= limits.FILE_BYTES,
        f"{origin} holds {size / 1e9:.1f} GB, and the limit is {limits.FILE_BYTES / 1e9:g} GB. Save it as "
        "Parquet, or as one file per client.",
    )


def header_among(rows: Sequence[Sequence[str]], expected: Collection[str]) -> tuple[int, int]:
    """How many `expected` headings the header has, and its position. A title fills few of the columns."""
    keys = {folded(name) for name in expected}
    filled = [[text for cell in row if (text := cell.strip(_SPACES))] for row in rows]
    named = [len(keys & set(map(folded, cells))) for cells in filled]
    widest = max(map(len, filled), default=0)
    best = max(range(len(rows)), key=lambda row: (named[row], 2 * len(filled[row]) > widest), default=0)
    return (named[best], best) if rows else (0, 0)


def above_header(origin: str, rows: Sequence[Sequence[str]]) -> tuple[str, ...]:
    count = sum(any(cell.strip(_SPACES) for cell in row) for row in rows)
    notice = f"{origin}: the header is row {len(rows) + 1}, and the text above it was not read."
    return (notice,) if count else ()


def sheet_of(origin: str, names: Sequence[str], columns: Sequence[Any], rows: Array, **about: Any) -> Sheet:
    """Without blank rows, repeats of the header, or columns that have neither heading nor cells."""
    headings, cells = dict[str, str](), dict[str, Any]()
    blank, repeated = np.ones(len(rows), bool), np.ones(len(rows), bool)
    for position, (name, column) in enumerate(zip(names, columns, strict=True)):
        name, column = " ".join(name.strip(_SPACES).split()), _plain(column)
        is_text = pa.types.is_large_string(column.type)
        if not name and column.null_count == len(column):
            continue
        if blank.any():
            blank &= mask(column.is_null())
        if name and repeated.any():
            repeated &= is_text and mask(pc.equal(column, name))
        name = name or UNNAMED.format(position)
        if (key := folded(name)) in headings:
            raise InputError(f"{origin} has two columns called {headings[key]!r}. Rename or remove one.")
        headings[key], cells[key] = name, column
    require(cells, f"{origin} is empty. Give it a row of headings, and a row for each example.")
    # A row of a frame is an example even if all of it is missing, and predictions go by position.
    if not about.get("counted_from_0") and not (kept := ~(blank | repeated)).all():
        rows, cells = rows[kept], {key: column.filter(pa.array(kept)) for key, column in cells.items()}
    require(len(rows), f"{origin} has a header and no rows. Add some, or leave it out.")
    return Sheet(origin, headings, cells, rows, **about)


def mask(truths: Any) -> Array:
    """False where it is null."""
    return np.asarray(truths.fill_null(False).to_numpy(zero_copy_only=False))


def _plain(column: Any) -> Any:
    """In one piece, with blank text as null."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if str(column.type) in ("string", "large_string", "string_view", "null"):
        column = pc.utf8_trim(column.cast(pa.large_string()), _SPACES)
        column = pc.if_else(pc.equal(column, ""), None, column)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column

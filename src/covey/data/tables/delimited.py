"""CSV and TSV, with any of the usual separators."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from covey.data.raw import reading
from covey.data.tables.sheet import (
    ROWS_SEARCHED,
    Sheet,
    above_header,
    header_among,
    mask,
    require_bytes,
    require_size,
    sheet_of,
)
from covey.errors import InputError
from covey.text import read_text

_SEPARATORS = "\t;|,"  # in a tie the first wins, since commas also occur in numbers
_CHARACTERS_SEARCHED = 1 << 22
_BLOCK_BYTES = 1 << 24  # which must hold a row


@dataclass(frozen=True)
class _Opening:
    """The first rows, as one separator splits them."""

    separator: str
    rows: list[list[str]]
    ends: list[int]  # of each row in the text
    header: int
    width: int
    merit: tuple[int, bool, int]


def read(path: Path, expected: Collection[str]) -> Sheet:
    with reading(path, "a table"):
        require_bytes(str(path), path.stat().st_size)
        text = read_text(path)
        start = text[:_CHARACTERS_SEARCHED]
        found = max((_opening(start, s, expected) for s in _SEPARATORS), key=lambda opening: opening.merit)
        if not any(found.rows):
            raise InputError(f"{path} is empty. Give it a row of headings, and a row for each example.")
        require_size(str(path), text.count("\n"), found.width)
        separator, names, end = found.separator, found.rows[found.header], found.ends[found.header]
        text = text[end:]
        if f"{separator} " in start[:end]:  # Arrow takes a quote after a space as text
            text = re.sub(f'{re.escape(separator)} +"', f'{separator}"', text)
        body, unclosed = text.encode() + b"\n", text.count('"') % 2
        del text
        columns, rows = _parsed(path, body, found)
        del body
        for column in columns if unclosed else ():
            if (spanning := mask(pc.match_substring(column, "\n"))).any():
                raise InputError(f"{path}, row {rows[spanning.argmax()]}: a quote is not closed. Close it.")
        return sheet_of(
            str(path),
            (names + [""] * found.width)[: found.width],
            columns,
            rows,
            usual_point=separator == ",",
            notices=above_header(str(path), found.rows[: found.header]),
        )


def _opening(text: str, separator: str, expected: Collection[str]) -> _Opening:
    stream, rows, ends = io.StringIO(text), [], []
    with suppress(csv.Error):  # a cell is too long, as under the wrong separator
        for row in islice(csv.reader(stream, delimiter=separator, skipinitialspace=True), ROWS_SEARCHED):
            rows.append(row)
            ends.append(stream.tell())
    named, header = header_among(rows, expected)
    names = rows[header] if rows else []
    needed = max((position + 1 for position, name in enumerate(names) if name.strip()), default=1)
    widths = Counter(len(row) for row in rows[header + 1 :] if any(row))
    # Rows may end in a separator that the header lacks, or the other way round.
    fitting = Counter(len(r) for r in rows[header + 1 :] if len(r) >= needed and not any(r[len(names) :]))
    width = max(fitting, key=fitting.__getitem__, default=needed)
    return _Opening(separator, rows, ends, header, width, (named, needed > 1, widths[width]))


def _parsed(path: Path, body: bytes, found: _Opening) -> tuple[list[Any], Any]:
    """Every cell as text, and each row's number."""
    before, names = found.header + 1, [str(position) for position in range(found.width)]
    blank, ragged = list[int](), list[Any]()

    def on_ragged(row: Any) -> str:
        if row.text.replace(found.separator, "").strip():
            ragged.append(row)
            return "error"
        blank.append(row.number)
        return "skip"

    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            # Only a single thread knows the numbers of ragged rows.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=found.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        if not ragged:
            raise
        row = ragged[0]
        raise InputError(
            f"{path}, row {before + row.number}: {row.text[:60]!r} does not have the table's {found.width} "
            f"columns, but {row.actual_columns}. Give it a cell for each, put quotes around any that holds "
            f"{found.separator!r}, or remove the row."
        ) from None
    numbers = np.delete(np.arange(1, len(table) + len(blank) + 1), np.array(blank, np.int64) - 1)
    return table.columns, before + numbers

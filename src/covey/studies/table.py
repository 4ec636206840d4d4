"""A comparison's table as text, Markdown and CSV."""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from rich.cells import cell_len

from covey.reports import format_bytes, format_seconds
from covey.studies.figures import Row, Target

Cells = list[list[str]]

# A spreadsheet may skip spaces before it looks for a formula, and may split a line at semicolons.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$!#@]|:(?=//)|(?<=www)\.")


def cells(rows: Sequence[Row], measure: str) -> Cells:
    """For people, with the header first."""
    header = ["Plan", measure.capitalize(), "Rounds", "Time", "Bytes", "Memory", "Outcome"]
    return [header] + [
        [
            row["plan"],
            _score(row, measure),
            _cost(row["rounds"], lambda rounds: f"{rounds:,.1f}".removesuffix(".0")),
            _cost(row["seconds"], format_seconds),
            _cost(row["bytes"], format_bytes),
            "" if row["memory_bytes"] is None else format_bytes(row["memory_bytes"]),
            outcome(row),
        ]
        for row in rows
    ]


def outcome(row: Row) -> str:
    words = {"missed": "never did", "diverged": "diverged", "failed": "failed"}
    troubles = [f"{row[status]} {word}" for status, word in words.items() if row[status]]
    return ", ".join([f"{row['reached']} of {row['seeds']} reached", *troubles])


def score_text(measure: str, value: float) -> str:
    return f"{value:.2%}" if measure == "accuracy" else f"{value:.4g}"


def caption(target: Target, seeds: int, held_out: bool) -> str:
    where = "the clients' held-out data" if held_out else "the test set"
    over = f"mean ± deviation over {seeds} seeds" if seeds > 1 else "under one seed"
    score = f"{target.measure.capitalize()} is the final one on {where}, {over}."
    if target.level is None:
        return f"{score} There is no target, since no plan trained long enough under every seed."
    aim = f"{target.measure} {score_text(target.measure, target.level)}"
    if target.window > 1:
        aim += f" over {target.window} evaluations"
    if target.set_by:
        aim += f", the best that {target.set_by} reached under every seed"
    return f"{score} Rounds, simulated time and bytes are medians to {aim}. Memory is the slowest client's."


def as_text(table: Cells) -> str:
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]

    def padded(place: int, cell: str) -> str:
        gap = " " * (widths[place] - cell_len(cell))
        return cell + gap if place in (0, len(widths) - 1) else gap + cell

    return "\n".join("  ".join(padded(*pair) for pair in enumerate(row)).rstrip() for row in table)


def as_markdown(table: Cells, note: str) -> str:
    header, *rows = ([_escaped(cell) for cell in row] for row in table)
    rule = ["---", *["---:"] * (len(header) - 2), "---"]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows)) + f"\n{_escaped(note)}\n"


def as_csv(rows: Sequence[Row]) -> str:
    """For programs, in plain units. A figure that does not exist is an empty cell."""
    written = io.StringIO()
    csv.writer(written).writerows([list(rows[0]), *([_inert(v) for v in row.values()] for row in rows)])
    return written.getvalue()


def _inert(value: Any) -> Any:
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", value)
    return None if value == math.inf else value


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)


def _score(row: Row, measure: str) -> str:
    if row[measure] is None:
        return "diverged" if row["diverged"] else "failed"
    mean, deviation = score_text(measure, row[measure]), row[f"{measure}_deviation"]
    if deviation is None:
        return mean
    return f"{mean} ± {100 * deviation:.2f}" if measure == "accuracy" else f"{mean} ± {deviation:.2g}"


def _cost(value: float, spelled: Callable[[float], str]) -> str:
    return spelled(value) if math.isfinite(value) else "never"

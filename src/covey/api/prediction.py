"""What `predict` gives back, and its form as CSV."""

import csv
import re
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from covey.core.examples import Array

# Also after a semicolon, a tab or a line's end, where a spreadsheet in another locale starts a new cell.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


@dataclass(frozen=True, eq=False)
class Prediction:
    """One row for each example, in the order given.

    `values` has class names, or for regression quantities in the label's own units. `probabilities` has a
    column for each of `classes`. `keys` has each example's `row` or `file`, and a table's other columns.
    """

    values: Array
    keys: dict[str, list[Any]] = field(repr=False)
    classes: tuple[str, ...] | None = None
    probabilities: Array | None = None
    sets: list[tuple[str, ...]] | None = field(default=None, repr=False)  # if the run was calibrated
    notices: tuple[str, ...] = ()

    def columns(self) -> dict[str, list[Any]]:
        """As in the CSV file, and ready for `pandas.DataFrame`."""
        several = self.values.ndim > 1
        own = (
            {f"prediction {number}": values for number, values in enumerate(self.values.T.tolist())}
            if several
            else {"prediction": self.values.tolist()}
        )
        if self.classes and self.probabilities is not None:
            chances = np.round(self.probabilities, 6).T.tolist()
            own |= {
                f"probability {name}": column for name, column in zip(self.classes, chances, strict=False)
            }
        if self.sets is not None:
            own["set"] = [" | ".join(names) for names in self.sets]
        keys: dict[str, list[Any]] = {}
        for name, column in self.keys.items():
            while name in own or name in keys:
                name = f"input {name}"
            keys[name] = column
        return keys | own

    def write_csv(self, file: IO[str]) -> None:
        """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
        columns, writer = self.columns(), csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_inert, columns))
        cells = (map(_inert, column) if isinstance(column[0], str) else column for column in columns.values())
        writer.writerows(zip(*cells, strict=True))


def _inert(text: str) -> str:
    return _FORMULA.sub(r"\1'", text) if _FORMULA.search(text) and not _NUMBER.fullmatch(text) else text

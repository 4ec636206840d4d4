"""The tables of one data set.

Scaling needs the training rows, which are known only once the data is divided. Until then an example's
input is the number of its row, in all of the tables joined end to end.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np

from covey.core.examples import Array, Examples
from covey.data.naming import folded, listed
from covey.data.options import Options
from covey.data.preparation import Column, Preparation
from covey.data.raw import Part
from covey.data.tables import encoding
from covey.data.tables.cells import Cells
from covey.data.tables.sheet import Sheet
from covey.data.tables.summary import MOST_NUMBERED_CLASSES, ColumnSummary, Kind, Summary, classes_of
from covey.errors import InputError, require

_LARGEST_CLASS_NUMBER = 1e15
_FEWEST_IDENTIFIERS = MOST_NUMBERED_CLASSES + 1
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|mean):?", re.I)


class Tables:
    def __init__(self, sheets: Sequence[Sheet], options: Options) -> None:
        self.options, self._files = options, [Cells(sheet, options.categorical) for sheet in sheets]
        self._starts = np.cumsum([0, *map(len, sheets)])
        self._keys = [_label_key(sheet, options) for sheet in sheets]
        self.labels = [
            (cells.sheet.origin, _label(cells, key, options.regression))
            for cells, key in zip(self._files, self._keys, strict=True)
        ]
        self.classes = classes_of(self.labels, options.regression)
        require(
            not _FEWEST_IDENTIFIERS <= len(self.classes or ()) == self._starts[-1],
            f"Every row has another {self.labels[0][1].name!r}, so these are no classes. Check --label.",
        )

    def part(self, file: int, training: bool) -> Part:
        cells, key, name = self._files[file], self._keys[file], self.options.client_column
        y = encoding.targets(cells, key, Column(name=key, kind="number"), self.classes)
        columns = {name: _clients(cells, name)} if name and training else {}
        numbers = np.arange(self._starts[file], self._starts[file + 1])[:, None]
        return Part(cells.sheet.origin, numbers, y, self.classes, columns, checked=True)

    def summaries(self, training: Examples) -> dict[str, Summary]:
        """Of each file that has any of these rows."""
        chosen = np.zeros(self._starts[-1], bool)
        chosen[training.take()[0]] = True
        return {
            self._files[file].sheet.origin: self._summary(file, rows)
            for file, rows in enumerate(np.split(chosen, self._starts[1:-1]))
            if rows.any()
        }

    def encoder(self, preparation: Preparation) -> tuple[Callable[[Examples], Examples], list[str]]:
        """A function from examples to their prepared form, and notices. What was shared stays shared."""
        assert preparation.table is not None
        label, classes = preparation.table.label, preparation.classes
        x, notices = encoding.inputs(self._files, preparation.table)
        pairs = zip(self._files, self._keys, strict=True)
        y = np.concatenate([encoding.targets(cells, key, label, classes) for cells, key in pairs])
        if label.kind == "category":
            labels = map(encoding.label_words, self._files, self._keys)
            notices += encoding.respellings(label.name, list(labels))
        pools: dict[int, Examples] = {}

        def encoded(examples: Examples) -> Examples:
            if id(examples.x) not in pools:
                rows = examples.x[:][:, 0]
                whole = np.array_equal(rows, np.arange(len(y)))
                pools[id(examples.x)] = Examples(x, y) if whole else Examples(x.subset(rows), y[rows])
            pool = pools[id(examples.x)]
            return pool if examples.rows is None else pool.subset(examples.rows)

        return encoded, notices

    def _summary(self, file: int, rows: Array) -> Summary:
        cells, label_key, options = self._files[file], self._keys[file], self.options
        ignored, client, columns = set(map(folded, options.ignore)), folded(options.client_column or ""), []
        for key in cells.sheet.cells:
            if key != label_key and (key != client or key in ignored):
                columns.append(_column(cells, key, "ignored" if key in ignored else cells.kind(key), rows))
        label = self.labels[file][1]
        if label.kind == "number":
            label = _column(cells, label_key, "number", rows).model_copy(
                update={"categories": label.categories}
            )
        return Summary(rows=int(rows.sum()), label=label, columns=tuple(columns))


def _label_key(sheet: Sheet, options: Options) -> str:
    names = options.label_names
    if len(names) == 1:
        return sheet.key(names[0])
    found = [folded(name) for name in names if folded(name) in sheet.cells]
    if len(found) != 1:
        raise InputError(
            f"Cannot tell which column of {sheet.origin} to predict. Give --label one of "
            f"{listed(list(sheet.headings.values()), limit=30)}."
        )
    return found[0]


def _label(cells: Cells, key: str, regression: bool) -> ColumnSummary:
    name, numeric = cells.sheet.headings[key], regression or cells.label_kind(key) == "number"
    if numeric:
        values = cells.numbers(key)
        _require_filled(cells, key, np.isnan(values), "the label")
        _refuse_totals(cells)
        few = np.unique(values)[: MOST_NUMBERED_CLASSES + 1]
        whole = (few == np.floor(few)).all() and np.abs(few).max() < _LARGEST_CLASS_NUMBER
        if regression or len(few) > MOST_NUMBERED_CLASSES or not whole:
            return ColumnSummary(name=name, kind="number")
        return ColumnSummary(name=name, kind="number", categories=tuple(str(int(value)) for value in few))
    cells.require_few_categories(key)
    words = cells.words(key)
    _require_filled(cells, key, words.codes < 0, "the label")
    return ColumnSummary(name=name, kind="category", categories=tuple(words.names))


def _refuse_totals(cells: Cells) -> None:
    """Under a label of numbers, a closing row of totals would pass for an example."""
    for key, column in cells.sheet.cells.items():
        last = column[-1].as_py()
        if isinstance(last, str) and _TOTAL.fullmatch(last) and cells.verbatim(key).count(last) == 1:
            raise cells.sheet.refusal(
                key,
                -1,
                f"{last!r} seems to mark a row of totals. Remove it, or if it is an example, move it up.",
            )


def _clients(cells: Cells, name: str) -> Array:
    words = cells.words(key := cells.sheet.key(name))
    _require_filled(cells, key, words.codes < 0, "the client")
    numbered = all(word.isdecimal() for word in words.names)
    return np.asarray(np.array([f"{name}_{word}" if numbered else word for word in words.names])[words.codes])


def _require_filled(cells: Cells, key: str, missing: Array, what: str) -> None:
    if missing.any():
        more = f", as it is in {missing.sum() - 1:,} more" if missing.sum() > 1 else ""
        raise cells.sheet.refusal(
            key, missing.argmax(), f"{what} is missing{more}. Fill in or remove the row."
        )


def _column(cells: Cells, key: str, kind: Kind, rows: Array) -> ColumnSummary:
    summary = ColumnSummary(name=cells.sheet.headings[key], kind=kind)
    if kind == "category":
        cells.require_few_categories(key)
        words = cells.words(key)
        codes = words.codes[rows & (words.codes >= 0)]
        # Sorted, since the order of first appearance would tell of the rows.
        names = sorted(words.names[code] for code in np.flatnonzero(np.bincount(codes)))
        return summary.model_copy(update={"count": len(codes), "categories": tuple(names)})
    if kind != "number":
        return summary
    values = cells.numbers(key)
    if not len(values := values[rows & ~np.isnan(values)]):
        return summary
    mean = float(values.mean() if np.ptp(values) else values[0])
    squares = float(np.square(values - mean).sum())
    return summary.model_copy(update={"count": len(values), "mean": mean, "squares": squares})

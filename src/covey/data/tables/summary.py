"""What one file or site tells of its table, and how these summaries merge into one preparation."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field

from covey.data import limits
from covey.data.naming import folded, listed, natural_key
from covey.data.options import Options
from covey.data.preparation import Column, Plain, Preparation, Table
from covey.errors import InputError, require, unknown

Kind = Literal["number", "category", "empty", "ignored", "identifier", "date", "nested", "unnamed"]
MOST_NUMBERED_CLASSES = 20  # a label with more distinct whole numbers is a quantity

_USABLE = ("number", "category")
_REASONS = {
    "ignored": "ignored",
    "identifier": "identifiers or free text; to use one, set categorical",
    "date": "dates or times; turn one into a number, such as an age, to use it",
    "nested": "neither numbers nor text",
    "unnamed": "no heading",
    "empty": "no values",
    "constant": "the same in every row",
    "site": "the same throughout each client, so it only names the client",
}
_LISTED = 30

Count = Annotated[int, Field(ge=0, lt=2**53)]


class ColumnSummary(Plain):
    """`count` cells are not missing. `squares` sums their squared distances from `mean`."""

    name: str
    kind: Kind
    count: Count = 0
    mean: Annotated[float, Field(ge=-1e101, le=1e101)] = 0.0
    squares: Annotated[float, Field(ge=0, le=1e220)] = 0.0
    categories: Annotated[tuple[str, ...], Field(max_length=limits.CATEGORIES)] = ()


class Summary(Plain):
    """Of training rows. The label's categories are the classes in any row, or its few whole numbers."""

    rows: Count
    label: ColumnSummary
    columns: Annotated[tuple[ColumnSummary, ...], Field(max_length=limits.COLUMNS)]


def classes_of(labels: Sequence[tuple[str, ColumnSummary]], regression: bool) -> tuple[str, ...] | None:
    """From each source's label. None if they are quantities."""
    for source, label in labels:
        require(not (conflict := _clash(*labels[0], source, label)), conflict)
    names = _united(label for _, label in labels)
    if labels[0][1].kind == "category":
        return names
    whole = all(name.removeprefix("-").isdecimal() and len(name) < 20 for name in names)
    few = whole and len(names) <= MOST_NUMBERED_CLASSES and all(label.categories for _, label in labels)
    return tuple(sorted(names, key=int)) if few and not regression else None


def conflict(first: tuple[str, Summary], second: tuple[str, Summary]) -> str:
    """Why two sources cannot train together, or nothing."""
    for (one, ours), (other, theirs) in ((first, second), (second, first)):
        columns = {folded(column.name): column for column in theirs.columns}
        for column in ours.columns:
            if column.kind in _USABLE and folded(column.name) not in columns:
                return (
                    f"The column {column.name!r} is in {one} and not in {other}. Add or rename it there, or "
                    "ignore it."
                )
            if clash := _clash(one, column, other, columns.get(folded(column.name), column)):
                return clash
    return _clash(first[0], first[1].label, second[0], second[1].label)


def merged(
    summaries: Mapping[str, Summary], classes: tuple[str, ...] | None, options: Options
) -> tuple[Preparation, list[str]]:
    """The preparation, and notices. It depends on the order of sources only for how names are spelled."""
    sources, by_key = list(summaries.items()), dict[str, list[ColumnSummary]]()
    for _, summary in sources:
        for column in summary.columns:
            by_key.setdefault(folded(column.name), []).append(column)
    labels = [summary.label for _, summary in sources]
    for name in (*options.ignore, *options.categorical):
        if folded(name) not in by_key and folded(name) != folded(labels[0].name):
            raise unknown("column", name, [found[0].name for found in by_key.values()])
    rows, asked = sum(summary.rows for _, summary in sources), set(map(folded, options.categorical))
    columns, left_out = list[Column](), dict[str, list[str]]()
    for key in sorted(by_key, key=natural_key):
        found = by_key[key]
        kinds = {column.kind for column in found} - {"empty"}
        reason: str | None = next((kind for kind in _REASONS if kind in kinds), None if kinds else "empty")
        if not reason and (len(kinds) > 1 or len(found) != len(sources)):
            _refuse(sources, key)
        if reason := reason or _uninformative(found, rows, key in asked):
            left_out.setdefault(reason, []).append(found[0].name)
        else:
            columns.append(_column(found, rows))
    notices = [
        f"Left out ({_REASONS[reason]}): {listed(names, limit=_LISTED)}."
        for reason, names in left_out.items()
    ]
    require(columns, " ".join(["No column can be used to predict from.", *notices]))
    label = Column(name=labels[0].name, kind="category") if classes else _column(labels, 0)
    require(
        len(classes) > 1 if classes else _moments(labels)[1],
        f"The label {label.name!r} is the same in every row, so there is nothing to learn.",
    )
    table = Table(label=label, columns=tuple(columns))
    _check_limits(table, classes)
    preparation = Preparation(
        input_shape=(table.width,),
        input_type="float32",
        outputs=len(classes) if classes else 1,
        classes=classes,
        table=table,
    )
    return preparation, [*_described(table, classes, labels[0].kind == "number", options), *notices]


def _clash(one: str, ours: ColumnSummary, other: str, theirs: ColumnSummary) -> str:
    if {ours.kind, theirs.kind} != set(_USABLE):
        return ""
    numeric, wordy = (one, other) if ours.kind == "number" else (other, one)
    return (
        f"The column {ours.name!r} has numbers in {numeric} and categories in {wordy}, such as "
        f"{listed([*ours.categories, *theirs.categories][-1:])!r}. Write them alike, or set categorical."
    )


def _refuse(sources: list[tuple[str, Summary]], key: str) -> None:
    holder = next(
        s for s in sources if any(folded(c.name) == key and c.kind in _USABLE for c in s[1].columns)
    )
    found = next(filter(None, (conflict(holder, source) for source in sources)), "")
    raise InputError(found or f"The column {key!r} is given twice.")


def _uninformative(found: list[ColumnSummary], rows: int, asked_for: bool) -> str | None:
    count = sum(column.count for column in found)
    if not count or count < rows:
        return None if count else "empty"
    if len(_united(found)) <= 1 and not _moments(found)[1]:
        return "constant"
    steady = all(len(column.categories) <= 1 and not column.squares for column in found)
    values = {(column.mean, *map(folded, column.categories)) for column in found}
    return "site" if steady and len(values) == len(found) < rows and not asked_for else None


def _column(found: Sequence[ColumnSummary], rows: int) -> Column:
    name, flagged = found[0].name, sum(column.count for column in found) < rows
    if any(column.kind == "category" for column in found):
        return Column(name=name, kind="category", categories=_united(found), flagged=flagged)
    mean, deviation = _moments(found)
    return Column(name=name, kind="number", mean=mean, scale=deviation or 1.0, flagged=flagged)


def _moments(found: Sequence[ColumnSummary]) -> tuple[float, float]:
    count, means = max(sum(column.count for column in found), 1), {c.mean for c in found if c.count}
    # Rounding must not give a constant column a spread.
    mean = means.pop() if len(means) == 1 else math.fsum(c.count * c.mean for c in found) / count
    return mean, math.sqrt(math.fsum(c.squares + c.count * (c.mean - mean) ** 2 for c in found) / count)


def _united(found: Iterable[ColumnSummary]) -> tuple[str, ...]:
    first: dict[str, str] = {}
    for column in found:
        for name in column.categories:
            first.setdefault(folded(name), name)
    return tuple(first[key] for key in sorted(first, key=natural_key))


def _check_limits(table: Table, classes: tuple[str, ...] | None) -> None:
    for name, names in ((table.label.name, classes or ()), *((c.name, c.categories) for c in table.columns)):
        require(
            len(names) <= limits.CATEGORIES,
            f"The column {name!r} has {len(names):,} categories, and the limit is {limits.CATEGORIES:,}.",
        )
    require(
        table.width <= limits.INPUTS,
        f"The columns and their categories come to {table.width:,} inputs, and the limit is "
        f"{limits.INPUTS:,}. Ignore some.",
    )


def _described(table: Table, classes: tuple[str, ...] | None, numeric: bool, options: Options) -> list[str]:
    target = f"one of {listed(classes, limit=MOST_NUMBERED_CLASSES)}" if classes else "a quantity"
    if numeric and classes and len(classes) > 2:
        target += "; for a quantity, set regression=true"
    elif not classes and not options.regression:
        target += "; for classes, name it in categorical"
    groups = {
        "Numbers": [column.name for column in table.columns if column.kind == "number"],
        "Categories": [f"{c.name} ({len(c.categories)})" for c in table.columns if c.kind == "category"],
        "With missing values, which are flagged": [column.name for column in table.columns if column.flagged],
    }
    lines = [f"{title}: {listed(names, limit=_LISTED)}." for title, names in groups.items() if names]
    return [f"Predicting {table.label.name}: {target}.", *lines]

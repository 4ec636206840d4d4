"""What a sheet's cells mean: numbers, categories, or something that a model cannot use."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covey.core.examples import Array
from covey.data import limits
from covey.data.naming import folded
from covey.data.tables.numbers import Readings, any_matches, floats, readings
from covey.data.tables.sheet import Sheet, mask
from covey.data.tables.summary import Kind
from covey.errors import InputError, require
from covey.text import MISSING

_LARGEST = 1e100  # so that squares can be summed
_MOST_STRAY_SHARE = 0.2
_FEW_WORDS, _MANY_NUMBERS = 3, 10
_FEW_CATEGORIES, _MOST_GUESSED_CATEGORIES = 20, 1000
_FEWEST_NAMES, _FEWEST_SERIALS = 5, 20
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|uuid|mrn)|index|id[\W_].*)|.*[a-z]I[Dd]")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    r"(?i)^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?:\d\d"
    rf"|\d\d?[- .]+{_MONTH}[- ,]+\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})([T ,:].*)?$"
)
_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}")


@dataclass(frozen=True, eq=False)
class Words:
    """Row `i` has `names[codes[i]]`, or is missing if that is −1. `respelled` lists the other spellings."""

    codes: Array
    names: list[str]
    respelled: dict[str, str]


class Cells:
    def __init__(self, sheet: Sheet, categorical: Collection[str] = ()) -> None:
        self.sheet, self._categorical = sheet, {folded(name) for name in categorical}
        self._readings: dict[str, Readings] = {}
        self._words: dict[str, Words] = {}

    def kind(self, key: str) -> Kind:
        """Of a column that may become an input."""
        kind, name = self.label_kind(key), self.sheet.headings[key]
        if key in self._categorical or kind not in ("number", "category"):
            return kind
        if key.startswith("unnamed: "):
            return "unnamed"
        if kind == "number":
            values = self._read(key).best
            values = values[~np.isnan(values)]
            if (values != np.floor(values)).any():
                return kind
            serial = len(values) >= _FEWEST_SERIALS and np.ptp(values) == len(values) - 1
            if _IDENTIFIER.fullmatch(name) or (serial and len(np.unique(values)) == len(values)):
                return "identifier"
            if not (self._is_text(key) and any_matches(self.sheet.cells[key], r"^0\d+$")):
                return kind  # otherwise they are codes, such as postcodes
        text = self._text(key)
        distinct, present = pc.count_distinct(text).as_py(), len(text) - text.null_count
        many = distinct > min(max(_FEW_CATEGORIES, present / 2), _MOST_GUESSED_CATEGORIES)
        unique = distinct == present and (present >= _FEWEST_NAMES or _IDENTIFIER.fullmatch(name))
        return "identifier" if many or unique else "category"

    def label_kind(self, key: str) -> Kind:
        stored = self.sheet.cells[key].type
        if pa.types.is_nested(stored) or "binary" in str(stored) or isinstance(stored, pa.BaseExtensionType):
            return "nested"
        if key in self._categorical or pa.types.is_boolean(stored):
            return "category"
        if pa.types.is_temporal(stored):
            return "date"
        if self._read(key).plain:
            return "empty" if np.isnan(self._read(key).best).all() else "number"
        text, numeric = self._text(key, none=True), ~np.isnan(self._read(key).best)
        present, count = len(text) - text.null_count, np.count_nonzero(numeric)
        if count == present:
            return "number" if count else "empty"
        words = pc.unique(text.filter(pa.array(~numeric)).drop_null())
        if count and _IDENTIFIER.fullmatch(self.sheet.headings[key]):
            return "category"
        mostly = present - count <= _MOST_STRAY_SHARE * present
        varied = len(np.unique(self._read(key).best[numeric])) > _MANY_NUMBERS
        if mostly or (len(words) <= _FEW_WORDS and (varied or 2 * count > present)):
            return "number"  # so that reading it names the stray word
        return "date" if mask(pc.match_substring_regex(words, _DATE)).mean() > 0.5 else "category"

    def numbers(self, key: str) -> Array:
        """NaN where missing."""
        sheet, found = self.sheet, self._read(key)
        values, column, name = found.best, sheet.cells[key], sheet.headings[key]
        if not found.plain:
            if (stray := np.isnan(values) & mask(self._text(key, none=True).is_valid())).any():
                row = int(stray.argmax())
                cause = (
                    "has another decimal mark than the rest of the column. Use one throughout."
                    if any(not np.isnan(other[row]) for other in found.values.values())
                    else "is not a number. Correct it, or empty the cell. If the column holds categories, "
                    f"use --set categorical={_quoted(name)}; to leave it out, --set ignore={_quoted(name)}."
                )
                raise sheet.refusal(key, row, f"{column[row].as_py()[:60]!r} {cause}")
            values = values if found.mark else self._settled(key, found)
            percent = mask(pc.ends_with(self._text(key), "%"))
            if percent.any() and (bare := ~percent & (np.abs(values) > 1)).any():
                raise sheet.refusal(key, bare.argmax(), "others have a % sign. Give it to all, or to none.")
        if (huge := np.abs(values) > _LARGEST).any():
            raise sheet.refusal(
                key, huge.argmax(), "the number is infinite or too large. Correct or empty it."
            )
        return values

    def words(self, key: str) -> Words:
        if key not in self._words:
            encoded = self._text(key).dictionary_encode()
            codes = encoded.indices.fill_null(-1).to_numpy()
            stored = [_category(word) for word in encoded.dictionary.to_pylist()]
            counts = np.bincount(codes + 1, minlength=len(stored) + 1)[1:]
            usual: dict[str, str] = {}
            for position in np.argsort(-counts, kind="stable"):
                usual.setdefault(folded(stored[position]), stored[position])
            number = {name: position for position, name in enumerate(usual)}
            renumbered = np.array([*(number[folded(word)] for word in stored), -1], np.int32)
            respelled = {word: usual[folded(word)] for word in stored if usual[folded(word)] != word}
            self._words[key] = Words(renumbered[codes], list(usual.values()), respelled)
        return self._words[key]

    def require_few_categories(self, key: str) -> None:
        count = pc.count_distinct(self._text(key)).as_py()
        require(
            count <= limits.CATEGORIES,
            f"{self.sheet.origin}, column {self.sheet.headings[key]!r}: there are {count:,} categories, and "
            f"the limit is {limits.CATEGORIES:,}. Group them, or do without the column.",
        )

    def verbatim(self, key: str) -> list[str]:
        return ["" if cell is None else str(cell) for cell in self.sheet.cells[key].to_pylist()]

    def _is_text(self, key: str) -> bool:
        stored = self.sheet.cells[key].type
        return not (
            pa.types.is_integer(stored) or pa.types.is_floating(stored) or pa.types.is_decimal(stored)
        )

    def _text(self, key: str, none: bool = False) -> Any:
        """Missing cells are null. "None", and "-" beside "+", are missing only among numbers."""
        try:
            text = self.sheet.cells[key].cast(pa.large_string())
        except pa.ArrowException:
            raise self.sheet.refusal(key, 0, "the cell is neither a number nor text.") from None
        kept = () if none else ("none", "-") if pc.any(pc.equal(text, "+")).as_py() else ("none",)
        missing = pc.is_in(text, _missing_words(kept))
        return pc.if_else(missing, None, text) if pc.any(missing).as_py() else text

    def _read(self, key: str) -> Readings:
        if key not in self._readings:
            self._readings[key] = (
                readings(self._text(key, none=True))
                if self._is_text(key)
                else Readings({".": floats(self.sheet.cells[key])}, ".", plain=True)
            )
        return self._readings[key]

    def _settled(self, key: str, found: Readings) -> Array:
        """For a column that shows no decimal mark of its own."""
        point, comma = found.values["."], found.values[","]
        if not (differing := (point != comma) & ~(np.isnan(point) & np.isnan(comma))).any():
            return point
        row = int(differing.argmax())
        cell = self.sheet.cells[key][row].as_py()
        if len(self._marks) == 1:
            return found.values[next(iter(self._marks))]
        if self.sheet.usual_point and not any_matches(self.sheet.cells[key], ","):
            return point
        raise self._ambiguous(key, row, cell)

    def _ambiguous(self, key: str, row: int, cell: str) -> InputError:
        return self.sheet.refusal(
            key,
            row,
            f"{cell!r} could be a fraction or thousands. Write the column without thousands separators, or "
            "give one of its fractions a fourth decimal.",
        )

    @cached_property
    def _marks(self) -> set[str]:
        """Those that other columns of numbers show."""
        texts = [key for key, column in self.sheet.cells.items() if pa.types.is_large_string(column.type)]
        numeric = (self._read(key) for key in texts if self.label_kind(key) == "number")
        return {found.mark for found in numeric if found.mark}


@cache
def _missing_words(but: tuple[str, ...]) -> Any:
    forms = (form for word in MISSING.difference(but) for form in (word, word.upper(), word.title()))
    return pa.array({"NaN", "NaT", *forms}, pa.large_string())


def _category(word: str) -> str:
    """A code is the same whether it was saved as 2 or as 2.0."""
    return whole[1] if (whole := _WHOLE.fullmatch(word)) else " ".join(word.split())


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[\w.-]+", name) else f'"{name}"'

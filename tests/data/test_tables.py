import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from spreadsheets import patients, write_hospitals, write_table

from covey.data import federate, from_objects, limits, load
from covey.errors import InputError

CLEAN = """\
age,income,town,outcome
30,1250.5,Zürich,ill
40,,Oslo,well
50,2000.25,Zürich,well
80,3500.75,,ill
"""
# Age; income and its flag; Oslo, Zürich and the town's flag.
AGES, INCOMES = np.array([30, 40, 50, 80]), np.array([1250.5, np.nan, 2000.25, 3500.75])
EXPECTED = np.column_stack(
    [
        (AGES - AGES.mean()) / AGES.std(),
        np.nan_to_num((INCOMES - np.nanmean(INCOMES)) / np.nanstd(INCOMES)),
        [[0, 0, 1, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]],
    ]
)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    """With the same file as the test set, so that every row is trained on."""

    def read(text, encoding="utf-8", test=None, **options):
        for name, content in (("train.csv", text), ("test.csv", test or text)):
            (tmp_path / name).write_bytes(content.encode(encoding))
        return prepared(tmp_path, **options)

    return read


def prepared(path, partition=None, clients=None, **options):
    dataset = load(str(path), **{"label": "outcome"} | options)
    return federate(dataset, clients=clients or (None if partition else 1), partition=partition, seed=0)


def assert_clean(data):
    np.testing.assert_allclose(data.test.x[:], EXPECTED, atol=1e-6)
    assert [data.classes[y].lower() for y in data.test.y] == ["ill", "well", "well", "ill"]


def column_of(*cells, heading="x", separator=","):
    rows = [(heading, "other", "outcome"), *((c, n % 3, "ab"[n % 2]) for n, c in enumerate(cells))]
    return "\n".join(separator.join(map(str, row)) for row in rows)


def told(data):
    return " ".join(data.notices)


SPELLINGS = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "title rows": "Our patients, by town, March\n\nage\n" + CLEAN,
    "Excel's separator line": "sep=;\n" + EUROPEAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n \n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "stray spaces": CLEAN.replace(",", "\xa0, "),
    "letter case": CLEAN.upper().replace("WELL\n50", "Well\n50"),
    "repeated header": CLEAN.replace("50,2000", CLEAN.splitlines()[0] + "\n50,2000"),
    "thousands": CLEAN.replace("1250.5", '"1,250.5"'),
    "thousands with decimal commas": EUROPEAN.replace("1250", "1.250").replace("3500", "3\xa0500"),
    "currency": re.sub(r"(\d+,\d+)", r"\1 €", EUROPEAN),
    "pandas' index": "\n".join(f"{n - 1 if n else ''},{row}" for n, row in enumerate(CLEAN.splitlines())),
    **{
        f"missing as {word}": CLEAN.replace(",,", f",{word},")
        for word in ("NA", "n/a", "NaN", "NULL", "?", "-")
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_files_as_people_save_them(read, spelling):
    assert_clean(read(SPELLINGS[spelling]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_encodings(read, encoding):
    assert_clean(data := read(CLEAN, encoding))
    assert data.table.columns[-1].categories == ("Oslo", "Zürich")


def test_respelled_classes_are_one_class_and_it_is_said(read):
    data = read(column_of(*range(6)).replace("1,1,b", "1,1,B.").replace("2,2,a", "2,2,\uff41"))
    assert (data.classes, data.test.y.tolist()) == (("a", "b"), [0, 1] * 3)
    assert "In outcome, read 'B.' as 'b', '\uff41' as 'a'." in data.notices


def test_a_workbook_is_read_from_the_sheet_with_the_label(tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    for row in (["Our patients"], [], ["age", "income", "town", "outcome", "seen"]):
        sheet.append(row)
    for row in pyarrow.csv.read_csv(pa.py_buffer(CLEAN.encode())).to_pylist():
        sheet.append([*row.values(), datetime.datetime(2024, 3, row["age"] // 10)])
    for name in ("train.xlsx", "test.xlsx"):
        book.save(tmp_path / name)
    assert_clean(data := prepared(tmp_path))
    assert re.search("header is row 3.*Data was read, and not Sheet.*dates.*: seen", told(data))


def test_parquet_and_arrow_tables(tmp_path):
    table = pyarrow.csv.read_csv(pa.py_buffer(CLEAN.encode()))
    for name in ("train.parquet", "test.parquet"):
        pyarrow.parquet.write_table(table, tmp_path / name)
    assert_clean(prepared(tmp_path))
    assert_clean(federate(from_objects(table, table, label="outcome"), clients=1, partition=None, seed=0))


@pytest.mark.heavy
def test_frames_of_pandas_and_hugging_face(tmp_path):
    import datasets
    import pandas

    (tmp_path / "a.csv").write_text(CLEAN, "utf-8")
    frame = pandas.read_csv(tmp_path / "a.csv").set_axis([9, 7, 5, 3])
    pair = frame.drop(columns="outcome"), frame["outcome"]
    hub = datasets.Dataset.from_pandas(frame, preserve_index=False).class_encode_column("outcome")
    for source in (frame, frame.convert_dtypes(), frame.astype({"town": "category"}), pair, hub):
        dataset = from_objects(source, source, label="outcome")
        assert_clean(federate(dataset, clients=1, partition=None, seed=0))


@pytest.mark.parametrize(
    ("cells", "separator", "values"),
    [
        (["1.234", "2.500"], ",", [1.234, 2.5]),
        (["1.234", "2,5"], ";", [1234, 2.5]),
        (["1.234", "1.000.000"], ";", [1234, 1e6]),
        (["5%", "12.5 %"], ",", [0.05, 0.125]),
        (["−1e3", "+.5", "None"], ",", [-1000, 0.5]),
    ],
)
def test_numbers(read, cells, separator, values):
    column = read(column_of(*cells, separator=separator)).table.columns[-1]
    assert (column.mean, column.scale) == pytest.approx((np.mean(values), np.std(values)))


@pytest.mark.parametrize(
    ("cells", "categories"),
    [
        (["None", "mild", "NA", "mild"], ("mild", "None")),
        (["+", "-", "+", "-"], ("+", "-")),
        (["01234", "20095", "01234", "20095"], ("01234", "20095")),
        (["TRUE", "FALSE", "true", "TRUE"], ("FALSE", "TRUE")),
    ],
)
def test_categories(read, cells, categories):
    assert read(column_of(*cells)).table.columns[-1].categories == categories


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (column_of(17, 4, 99, heading="PatientID"), "identifiers"),
        (column_of(*"uvwxyz"), "identifiers or free text"),
        (column_of(*range(100, 130)), "identifiers"),
        (column_of("2024-03-01", "1.3.2024", "2024-03-01"), "dates"),
        (column_of(7, 7, 7), "the same in every row"),
        (column_of("", "NA", ""), "no values"),
    ],
)
def test_useless_columns_are_left_out_with_the_reason(read, text, reason):
    data = read(text)
    assert [column.name for column in data.table.columns] == ["other"]
    assert f"Left out ({reason}" in told(data)


def test_settings_overrule_the_guesses(read):
    data = read(column_of(*"uvwxyz"), categorical=("X",), ignore=("other",))
    assert [column.categories for column in data.table.columns] == [tuple("uvwxyz")]
    assert read(column_of(3, 1, 1, 10), label="x").classes == ("1", "3", "10")
    quantities = read(column_of(3, 1, 1, 10), label="x", regression=True)
    np.testing.assert_allclose(quantities.quantities(quantities.test.y)[:, 0], [3, 1, 1, 10], 1e-6)
    assert read(column_of(*range(0, 50, 2)), label="x").classes is None


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("age,outcome\n", {}, "a header and no rows"),
        (CLEAN, {"label": "outcom"}, "Did you mean 'outcome'"),
        (CLEAN, {"label": None}, "--label one of age, income, town, outcome"),
        (CLEAN, {"ignore": ("twon",)}, "Did you mean 'town'"),
        (CLEAN, {"regression": True}, "row 2, column 'outcome': 'ill' is not a number"),
        (CLEAN.replace("town", "AGE"), {}, "two columns called 'age'"),
        ("Title\n\n" + CLEAN.replace("\n50", "\n\n50 y"), {}, "row 7, column 'age': '50 y' is not a number"),
        (CLEAN.replace("Oslo,well", "Oslo,"), {}, "row 3, column 'outcome': the label is missing"),
        (CLEAN.replace("Oslo", "Oslo, Norway"), {}, "row 3: .* the table's 4 columns, but 5"),
        (CLEAN.replace("Oslo,well", 'Oslo,"well'), {}, "row 3: a quote is not closed"),
        (CLEAN.replace("1250.5", "inf"), {}, "row 2, column 'income': the number is infinite"),
        (EUROPEAN.replace("1250,5", "1250.5"), {}, "row 2, column 'income': .* another decimal mark"),
        (column_of("1.234", "2", separator=";"), {}, "row 2, column 'x': .* a fraction or thousands"),
        (column_of("5%", "0", "7"), {}, "row 4, column 'x': others have a % sign"),
        (column_of("$1", "$2", "€3"), {}, "row 4, column 'x': '€3' is not a number"),
        (column_of(1, 2) + "\n3,1,Total", {"label": "x"}, "row 4, .* a row of totals"),
        (CLEAN.replace("ill", "well"), {}, "the same in every row, so there is nothing to learn"),
        (CLEAN, {"ignore": ("age", "income", "town")}, "No column can be used"),
        (CLEAN, {"client_column": "town"}, "row 5, column 'town': the client is missing"),
    ],
)
def test_unclear_tables_are_refused_with_the_place_and_cause(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\3\4\0\0\0 cut short")
    with pytest.raises(InputError, match=name):
        prepared(tmp_path / name)


@pytest.mark.parametrize(
    ("limit", "value"), [("FILE_BYTES", 50), ("CELLS", 10), ("COLUMNS", 3), ("CATEGORIES", 1), ("INPUTS", 5)]
)
def test_limits(read, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InputError, match="the limit"):
        read(CLEAN)


def test_the_client_column_is_no_input_and_test_rows_do_not_set_the_scale(tmp_path):
    rows = patients()
    data = prepared(write_table(tmp_path / "a.csv", rows), "column:hospital", client_column="hospital")
    assert data.names.tolist() == ["north", "south", "west"]
    assert [column.name for column in data.table.columns] == ["age", "bmi", "cost", "smoker"]
    assert (len(data.test), data.sizes.sum()) == (30, 120)
    ages = np.delete([row["age"] for row in rows], data.test.rows)
    assert (data.table.columns[0].mean, data.table.columns[0].scale) == pytest.approx(
        (ages.mean(), ages.std())
    )


def test_merged_summaries_give_what_the_pooled_rows_would(tmp_path):
    write_hospitals(tmp_path / "sites")
    apart = prepared(tmp_path / "sites", "natural")
    rows = [row for row in patients() if (row["hospital"], row["outcome"]) != ("west", "severe")]
    write_table(tmp_path / "pooled/train.csv", rows)
    write_table(tmp_path / "pooled/test.csv", patients(60, seed=1))
    pooled = prepared(tmp_path / "pooled", ignore=("hospital",))
    assert apart.classes == pooled.classes == ("mild", "severe", "well")
    assert (apart.label_counts(3) == 0).tolist() == [[False] * 3, [False] * 3, [False, True, False]]
    np.testing.assert_allclose(apart.test.x[:], pooled.test.x[:], atol=1e-6)
    assert "only names the client): hospital" in told(apart)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (column_of(1, 2, heading="y"), r"column 'x' is in .*a\.csv and not in .*b\.csv"),
        (column_of("low", "low"), r"'x' has numbers in .*a\.csv and categories in .*b\.csv, such as 'low'"),
    ],
)
def test_clients_that_disagree_are_named(tmp_path, other, message):
    (tmp_path / "a.csv").write_text(column_of(1, 2, 3, 4, 5))
    (tmp_path / "b.csv").write_text(other)
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, "natural")


def test_values_that_training_never_saw_are_neutral_and_noted(read):
    data = read(CLEAN, test="town,outcome,income,age\nBergen,ill,2250.5,\n")
    np.testing.assert_allclose(data.test.x[:], np.zeros((1, 6)), atol=1e-6)
    assert re.search("age is missing in 1 row.*never saw, which counts as none: Bergen", told(data))


def test_an_identifier_is_refused_as_the_label(tmp_path):
    with pytest.raises(InputError, match="Every row has another 'patient id'"):
        prepared(write_table(tmp_path / "a.csv", patients(30)), label="patient id")

import csv
import enum
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4

import msgspec
import pydantic
import pytest

from jalon.journal.values.codec import Codec
from jalon.specs.tables import BadRow, Converter, Field, read_table


class Level(enum.Enum):
    LOW = 1
    VERY_HIGH = 2


@dataclass
class Item:
    price: Decimal
    id: UUID = field(default_factory=uuid4)


class Model(pydantic.BaseModel):
    size: int


@pytest.fixture
def convert(tmp_path):
    def convert(annotation, *cells, separator=",", required=True):
        with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows([("id", "x"), *enumerate(cells)])
        table = read_table(tmp_path / "a.csv")
        converter = Converter(table, {"x": Field(annotation, required)})
        return [converter.convert(row).get("x", "left out") for row in table]

    return convert


@pytest.mark.parametrize(
    ("annotation", "spellings", "value"),
    [
        (str, ["007", " 007\u00a0"], "007"),
        (Any, ["12", " 12"], "12"),
        (int, ["1200", "1 200", "1200.0", "1.2E+3", "1,200.00", "+1200", "\uff11200"], 1200),
        (float, ["-1234.5", "-1.234,50", "(1,234.5)", "1'234.5-"], -1234.5),
        (float, ["0", "-0.0"], 0.0),
        (Decimal, ["12.5", "12,50", "012.500000", "1.25e1"], "12.5"),
        (Decimal, ["1234567", "1,234,567", "1.234.567", "12,34,567"], "1234567"),
        (Decimal, ["0,125", ".125"], "0.125"),
        (bool, ["TRUE", "yes", "1", "Wahr"], True),
        (date, ["2024-01-31", "31/01/2024", "1/31/2024", "31.1.2024", "31-Jan-2024", "January 31, 2024"], "2024-01-31"),
        (datetime, ["2024-01-31 14:30", "1/31/2024 2:30 PM", "2024/01/31 14:30:00"], "2024-01-31T14:30:00"),
        (datetime, ["2024-01-31T14:30Z", "2024-01-31 14:30:00+0000", "2024-01-31 14:30 UTC"], "2024-01-31T14:30:00Z"),
        (time, ["0:05", "12:05 am"], "00:05:00"),
        (timedelta, ["5400", "1h30m", "1:30:00", "PT90M"], "PT5400S"),
        (UUID, ["A" * 32, "{" + "a" * 32 + "}"], "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"),
        (Level, ["2", "2.0", "very high"], 2),
        (Literal["in-progress", "done"], ["In Progress"], "in-progress"),
        (int | None, [" "], None),
        (str | None, [""], None),
        (str, [""], ""),
        (int | str, ["7"], 7),
        (int | str, ["007"], "007"),
        (int | float, ["1.125"], 1.125),
        (Annotated[int, msgspec.Meta(gt=0, description="A count")], ["3.0"], 3),
        (Path | None, ["e\u0301.txt "], "e\u0301.txt"),
        (list[Decimal], ["[12.50]", '["12.5"]'], ["12.5"]),
        (dict[str, list[str]], ['{"a": [" 1"]}'], {"a": [" 1"]}),
        (Item, ['{"price": 2.0}', '{"price": "2"}'], {"price": "2"}),
        (Model, ['{"size": 2}'], {"size": 2}),
    ],
)
def test_every_spelling_gives_one_value_that_decodes(convert, annotation, spellings, value):
    for found in convert(annotation, *spellings):
        assert repr(found) == repr(value)
        Codec(annotation).read(msgspec.json.encode(found))


@pytest.mark.parametrize(
    ("annotation", "cell", "message"),
    [
        (Decimal, "1,234", "Write 1234 or 1.2340"),
        (float | str, "1,234", "Write 1234 or 1.2340"),
        (int, "1.000", "could be 1000"),
        (int, "1.5", "not a whole number"),
        (int, "1.23457E+15", "lost digits"),
        (int, "9" * 5000, "out of range"),
        (int, "", "is empty"),
        (float, "NaN", "not a number"),
        (float, "1e999", "out of range"),
        (Decimal, "1,23,4", "not a number"),
        (Decimal, "12 %", "not a number"),
        (bool, "maybe", "neither true nor false"),
        (date, "01/02/2024", "Write 2024-02-01 or 2024-01-02"),
        (date, "1700010112", "not a date"),
        (date, "2024-02-30", "not a date"),
        (date, "2024-02-03 10:00", "has a time of day"),
        (time, "25:00", "no valid time"),
        (timedelta, "1:30", "Write 1:30:00 or 0:01:30"),
        (timedelta, "soon", "not a duration"),
        (Literal["A", "B"], "A-", "one of: A, B"),
        (Level, "-2", "one of: 1, 2"),
        (Annotated[int, msgspec.Meta(gt=0)], "0", ">= 1"),
        (Annotated[str, msgspec.Meta(min_length=1)], "", "length >= 1"),
        (Path, "", "is empty"),
        (list[str], "a, b", "not a JSON list"),
        (Item, "{}", "price"),
        (Model, '{"size": "big"}', "size"),
    ],
)
def test_a_bad_cell_is_named_with_its_cause(convert, annotation, cell, message):
    with pytest.raises(BadRow) as caught:
        convert(annotation, cell)
    assert (caught.value.line, caught.value.column, caught.value.value) == (2, "x", cell)
    assert str(caught.value).startswith(f"Line 2, column 'x': '{cell[:20]}")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("annotation", "cells", "value"),
    [
        (Decimal, ["1,234", *["5"] * 200, "2,5"], "1.234"),
        (Decimal, ["1,234", "2.5"], "1234"),
        (Decimal, ["1.234", "2,5"], "1234"),
        (Decimal, ["1.234"], "1.234"),
        (int, ["1,234", "1,000,000"], 1234),
        (date, ["01/02/2024", "13/02/2024"], "2024-02-01"),
        (date, ["01/02/2024", "02/13/2024"], "2024-01-02"),
    ],
)
def test_the_rest_of_a_column_settles_two_readings(convert, annotation, cells, value):
    assert convert(annotation, *cells)[0] == value


@pytest.mark.parametrize(
    ("annotation", "cells", "separator"),
    [
        (Decimal, ["1.234"], ";"),
        (Decimal, ["1.234", "2,5", "2.5"], ","),
        (date, ["01/02/2024", "13/02/2024", "02/13/2024"], ","),
    ],
)
def test_conflicting_signs_settle_nothing(convert, annotation, cells, separator):
    with pytest.raises(BadRow, match=r"Line 2.*doesn't settle"):
        convert(annotation, *cells, separator=separator)


def test_an_empty_cell_leaves_a_default_alone(convert):
    assert convert(int | None, "", "0", required=False) == ["left out", 0]


def test_only_an_unused_column_that_looks_misspelt_is_warned_of(tmp_path):
    (tmp_path / "a.csv").write_text("id,Pirority,remarks\n1,2,3\n")
    converter = Converter(read_table(tmp_path / "a.csv"), {"id": Field(int, True), "priority": Field(int, False)})
    (warning,) = converter.warnings
    assert "'Pirority' is not used. Did you mean 'priority'?" in warning

import csv
import json
from decimal import Decimal

import pytest

from jalon.specs.tables import check_output, write_table
from jalon.specs.text import InvalidFile


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_csv_has_text_bare_and_the_rest_as_json(tmp_path):
    values = ['é "a",\r\nb', None, True, {"a": [1]}, Decimal("1.50"), -3, "-12,50", -1e-9]
    write_table(tmp_path / "a.csv", ["x"], ([value] for value in values))
    cells = [cell for (cell,) in read_csv(tmp_path / "a.csv")[1:]]
    assert cells == ['é "a",\r\nb', "", "true", '{"a":[1]}', "1.50", "-3", "-12,50", "-1e-9"]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+A1", "@SUM(A1)", " =1", "\t1", "\n=1", "-1\n=1", "\uff1d1"])
def test_no_csv_cell_is_a_formula(tmp_path, text):
    write_table(tmp_path / "a.csv", [text], [[text]])
    assert read_csv(tmp_path / "a.csv") == [["'" + text]] * 2


def test_json_lines_keep_values_and_repeated_names(tmp_path):
    write_table(tmp_path / "a.jsonl", ["state", "state", "state (2)"], [["=1", None, [1]]])
    assert json.loads((tmp_path / "a.jsonl").read_text()) == {"state": "=1", "state (3)": None, "state (2)": [1]}


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def rows():
        yield ["new"]
        raise KeyboardInterrupt

    path = tmp_path / "a.csv"
    path.write_text("old")
    check_output(path)
    with pytest.raises(KeyboardInterrupt):
        write_table(path, ["x"], rows())
    assert [file.read_text() for file in tmp_path.iterdir() if file.is_file()] == ["old"]


def test_a_replaced_file_keeps_its_link_and_its_permissions(tmp_path):
    target, link = tmp_path / "private.csv", tmp_path / "link.csv"
    target.touch(0o600)
    link.symlink_to(target)
    write_table(link, ["x"], [[1]])
    assert read_csv(target) == [["x"], ["1"]]
    assert target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("attempt", [check_output, lambda path: write_table(path, ["x"], [])])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.xls", r"\.csv or \.jsonl"),
        ("missing/a.csv", "no folder"),
        ("folder.csv", "not a regular file"),
        ("x" * 300 + ".csv", "too long"),
    ],
)
def test_a_path_that_cannot_be_written_is_refused(tmp_path, attempt, name, message):
    (tmp_path / "folder.csv").mkdir()
    with pytest.raises(InvalidFile, match=message):
        attempt(tmp_path / name)

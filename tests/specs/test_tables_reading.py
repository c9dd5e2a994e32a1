import json
import tracemalloc
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import openpyxl
import pytest

from jalon.specs.tables import BadRow, Converter, Field, read_table
from jalon.specs.text import InvalidFile

FIELDS = {"zip_code": Field(str, True), "amount": Field(Decimal, True)}
CLEAN = [{"zip_code": "007", "amount": "1234.5"}, {"zip_code": "é", "amount": "-2"}]


@pytest.fixture
def save(tmp_path):
    def save(text, name="rows.csv", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(text.encode(encoding))
        return path

    return save


def convert(path, fields=FIELDS, **options):
    table = read_table(path, expected=list(fields), **options)
    converter = Converter(table, fields)
    results = []
    for row in table:
        try:
            results.append(converter.convert(row))
        except BadRow as error:
            results.append(str(error))
    return results


def save_workbook(folder, *sheets, formats=None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    for cell, pattern in (formats or {}).items():
        sheet[cell].number_format = pattern
    book.save(folder / "rows.xlsx")
    return folder / "rows.xlsx"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "zip_code,amount\n007,1234.5\né,-2"),
        ("a.csv", '\ufeff"zip_code",amount\r\n007,1234.50\r\ne\u0301,-2.0\r\n'),
        ("a.csv", "zip_code,amount\r007,1234.5\ré,-2\r"),
        ("a.csv", "\ufeffsep=;\nzip_code;amount\n007;1234,5\né;-2\n"),
        ("a.csv", "Sales, by town;\n;\nZip Code;AMOUNT\n007;1.234,50\n\n;\né;(2)\n"),
        ("a.csv", "Amount,in euros\nzip_code,amount\n007,1234.5\né,-2\n"),
        ("a.csv", 'zip-code , amount\n "007" , "1,234.5"\né\u00a0, \u22122\n'),
        ("a.csv", ",zip\u00a0code,amount,,\n,007,1234.5,,\n,é,-2\n"),
        ("a.csv", "zip_code,amount\n007,1234.5,\né,-2,\n"),
        ("a.csv", "zip_code,amount\n007,1234.5\n\ufeffZIP_CODE,amount\né,-2\n"),
        ("a.txt", "amount|note|zip_code\n1234.5|a, b; c|007\n-2||é\n"),
        ("a.tsv", 'zip_code\tamount\tnote\n007\t1 234,5\t"No" he said\né\t-2\t5" disk\n'),
        ("a.jsonl", '\ufeff{"zip_code":"007","amount":1234.50}\r\n\n{}\n{"amount":"-2","zip_code":"é"}'),
        ("a.json", '[{"Zip Code":"007","amount":1.2345e3},\n{"Zip Code":"é","amount":-2}]'),
        ("a.json", '{"zip_code":"007","amount":1234.5}\n{"zip_code":"é","amount":-2}'),
    ],
)
def test_each_way_of_saving_gives_the_clean_result(save, name, text):
    assert convert(save(text, name)) == CLEAN


def test_a_title_is_skipped_with_a_warning_when_no_names_are_expected(save):
    table = read_table(save("Report\n\nid;price\n1;2,5\n2;3,5\n"))
    assert list(table) == [(4, {"id": "1", "price": "2,5"}), (5, {"id": "2", "price": "3,5"})]
    assert "line 3 is read as the header" in Converter(table, {}).warnings[0]


@pytest.mark.parametrize("expected", [(), ("word",)])
def test_a_single_column_is_never_split(save, expected):
    table = read_table(save("word\n12,50\n13,20\n14,10\nword\n"), expected=expected)
    assert [row.cells["word"] for row in table] == ["12,50", "13,20", "14,10", "word"]


@pytest.mark.parametrize("row", ["a,12,50,x", "a,12,50,", "a,12"])
def test_a_row_of_another_width_is_refused_and_the_rest_go_on(save, row):
    first, bad, last = convert(save(f'zip_code,amount,note\na,1,"two\nlines"\n{row}\nb,2,\n'))
    assert (first["amount"], last["amount"]) == ("1", "2")
    assert bad.startswith("Line 4:") and "but the header has 3" in bad


@pytest.mark.parametrize("rest", ['"b,2\nc,3\n', '"b,2\n"c",3\n', '"b,"2"\n', 'b,"2'])
def test_an_unclosed_quote_is_reported_where_it_opens(save, rest):
    with pytest.raises(InvalidFile, match="line 3: a quote"):
        convert(save("zip_code,amount\na,1\n" + rest))


def test_a_cell_may_be_huge(save):
    assert len(convert(save(f"zip_code,amount\n{'x' * 500_000},1\n"))[0]["zip_code"]) == 500_000


def test_an_encoding_that_is_not_unicode_must_be_named(save):
    path = save("zip_code,amount\n007,1234.5\né,-2\n", encoding="cp1252")
    with pytest.raises(InvalidFile, match="--encoding"):
        convert(path)
    assert convert(path, encoding="cp1252") == CLEAN


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "\n \n", "is empty"),
        ("a.csv", "zip_code,price\n", "no column for 'amount'. Its columns are 'zip_code', 'price'"),
        ("a.csv", "zip_code,amount,amount\n", "2 columns that could be 'amount'"),
        ("a.csv", "Zip Code,ZIP-CODE,amount\n", "2 columns that could be 'zip_code'"),
        ("a.jsonl", "\n", "is empty"),
        ("a.xls", "", "Save it as CSV"),
        ("a.xlsx", "zip_code,amount", "can't be read as a workbook"),
        ("a.json", '[\n{"a": 1},\n]', "line 3"),
        ("a.json", "[1, 2]", "not a JSON object"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(save, name, text, message):
    with pytest.raises(InvalidFile, match=message):
        convert(save(text, name))


def test_repeated_and_unnamed_columns_keep_their_cells(save):
    (row,) = read_table(save(",a,a\n0,1,2\n"))
    assert row.cells == {"column 1": "0", "a": "1", "a (2)": "2"}


def test_a_row_of_totals_is_refused_but_a_company_named_total_is_not(save):
    assert "adds up other rows" in convert(save("zip_code,amount\na,1.5\nb,2\nTotal,3.50\n"))[-1]
    assert convert(save("zip_code,amount\na,1.5\nb,2\nTotal,4\n"))[-1] == {"zip_code": "Total", "amount": "4"}


def test_json_columns_are_the_union_of_keys_and_rows_know_their_lines(save):
    table = read_table(save(json.dumps([{"a": 7.0}, {"b": [1], "a": " 7"}, {"a": 7.0}], indent=1), "a.json"))
    assert table.columns == ("a", "b")
    assert [(row.line, row.cells["b"], table.text(row, "a")) for row in table] == [
        (2, None, "7"),
        (5, [1], "7"),
        (11, None, "7"),
    ]


def test_json_lines_keep_every_digit_and_survive_a_cut_line(save):
    whole, cut = convert(save('{"zip_code":"a","amount":12345678901234567.89}\n{"zip_code":"b","am', "a.jsonl"))
    assert whole["amount"] == "12345678901234567.89"
    assert cut.startswith("Line 2:")


def test_a_bad_first_json_line_spoils_only_itself(save):
    bad, good = convert(save('{"amount":NaN}\n{"zip_code":"é","amount":-2}', "a.jsonl"))
    assert bad.startswith("Line 1:") and good == CLEAN[1]


def test_passes_may_overlap_and_do_not_see_later_edits(save):
    path = save("n\n" + "".join(f"{n}\n" for n in range(20_000)))
    table = read_table(path)
    path.write_text("other\n")
    assert sum(one == other for one, other in zip(table, table, strict=True)) == 20_000


@pytest.mark.parametrize(("name", "start", "row"), [("a.csv", "a,b\n", "%s,1\n"), ("a.jsonl", "", '{"a":"%s"}\n')])
def test_memory_does_not_grow_with_the_rows(save, name, start, row):
    path = save(start + row % ("x" * 1000) * 5000, name)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_table(path)) == 5000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_the_sheet_with_the_expected_columns_gives_the_clean_result(tmp_path):
    rows = [["Sales"], [], [None, "Zip Code", "Amount"], [None, 7, 1234.5], [], [None, "é", -2.0000000000000004]]
    assert convert(save_workbook(tmp_path, [["Read me"]], rows, formats={"B4": "000"})) == CLEAN


def test_a_hidden_sheet_is_passed_over(tmp_path):
    path = save_workbook(tmp_path, [["old"], [1]], [["new"], [2]])
    book = openpyxl.load_workbook(path)
    book.worksheets[0].sheet_state = "hidden"
    book.active = 1
    book.save(path)
    assert read_table(path).columns == ("new",)


def test_a_sheet_is_read_past_a_wrongly_recorded_size(tmp_path):
    path = save_workbook(tmp_path, [["zip_code", "amount"], ["007", 1234.5], ["é", -2]])
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "cut.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'ref="A1:B3"', b'ref="A1:A1"'))
    assert convert(tmp_path / "cut.xlsx") == CLEAN


def test_cells_without_a_value_spoil_only_the_columns_in_use(tmp_path):
    rows = [["zip_code", "amount", "note"], ["=A1", 1], ["#N/A", 1], [None, 1, "#REF!"]]
    formula, error, fine = convert(save_workbook(tmp_path, rows, formats={"A4": "0.00"}))
    assert formula.startswith("Line 2, column 'zip_code': '=A1' is a formula with no saved result")
    assert "'#N/A' is a spreadsheet error" in error
    assert fine == {"zip_code": "", "amount": "1"}


def test_a_sheets_dates_and_times_convert_like_their_text(tmp_path, save):
    values = [date(2024, 1, 2), datetime(2024, 1, 2), time(9, 30), timedelta(hours=26), True]
    fields = {name: Field(type(value), True) for name, value in zip("abcde", values, strict=True)}
    (typed,) = convert(save_workbook(tmp_path, [list(fields), values]), fields)
    assert typed == {"a": "2024-01-02", "b": "2024-01-02T00:00:00", "c": "09:30:00", "d": "P1DT7200S", "e": True}
    assert [typed] == convert(save("a,b,c,d,e\n2024-01-02,2024-01-02,9:30,26:00:00,TRUE"), fields)

"""Batches on files as people save them, on SQLite tables, and on a program's own rows."""

import asyncio
import dataclasses
import sqlite3
import sys
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal
from typing import NamedTuple

import openpyxl
import pydantic
import pytest
from support.tampering import sql

import jalon
from jalon.statemachine.batches import identity

SEEN = []


@pytest.fixture
def read(world, tmp_path):
    """The values that a batch's rows get for `value`, annotated as `kind`."""

    async def batch(text, kind, **options):
        async def main(value):
            SEEN.append(value)

        main.__annotations__["value"] = kind
        SEEN.clear()
        (file := tmp_path / "rows.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        async with world.engine(serve=[workflow := jalon.workflow(main)]) as engine:
            await engine.batch(workflow, file, concurrency=1, **options)
        return list(SEEN)

    return batch


@pytest.mark.parametrize(
    ("text", "kind", "options", "values"),
    [
        ('id,value\na,"1,158"\nb,776\nc,"2,000"\n', int, {}, [1158, 776, 2000]),
        ('id,value\na,"$1,234.50"\nb,($5.00)\nc,-$7\nd, $-   \ne,"$2,000"\n', float, {}, [1234.5, -5, -7, 0, 2000]),
        ("id;value\na;1\u202f234,50\u00a0€\nb;-3 €\n", Decimal, {}, [Decimal("1234.5"), -3]),
        ("id,value\na,CHF 1'234.50\n", Decimal, {}, [Decimal("1234.5")]),
        ('id,value\na,"$1,200"\n', int, {}, [1200]),
        ("id,value\na,$5\nb,6\n", int | str, {}, ["$5", 6]),
        ("id,value\na,Zoë\n".encode("utf-16"), str, {}, ["Zoë"]),
        ("\ufeffid\tvalue\r\na\tZoë\r\n".encode("utf-16-be"), str, {}, ["Zoë"]),
        ("id,Value (€)\na,1\n", int, {}, [1]),
        ("id;value\na;1.158\n", int, {"decimal": ","}, [1158]),
        ('id,value\na,"1,158"\n', float, {"decimal": ","}, [1.158]),
        (
            "id,value\na,01/02/24\nb,2024-03-04\n",
            date,
            {"date_format": "%d/%m/%y"},
            [date(2024, 2, 1), date(2024, 3, 4)],
        ),
        ("id,value\na,1/2/24 2:30 PM\n", datetime, {"date_format": "%m/%d/%y"}, [datetime(2024, 1, 2, 14, 30)]),
        ("id^value\na,b^7\n", int, {"delimiter": "^"}, [7]),
        ("Report\nvalue,Net = due\n1,2\n", int, {"columns": {"value": "Net = due"}}, [2]),
    ],
)
async def test_cells_are_read_as_they_were_meant(read, text, kind, options, values):
    assert await read(text, kind, **options) == values


@pytest.mark.parametrize(
    ("text", "kind", "options", "said"),
    [
        ("id;value\na;1.158\n", int, {}, "--decimal"),
        ('id,value\na,"1,158"\n', float, {}, "--decimal"),
        ("id,value\na,1.158 €\n", float, {}, "--decimal"),
        ("id,value\na,$5\nb,5 €\n", float, {}, r"mixes \$ and €"),
        ("id,value\na,5 LBS\n", float, {}, "not a number"),
        ("id,value\na,50¢\n", float, {}, "not a number"),
        ("id,value\na,01-02-2024\n", date, {}, "--date-format %d-%m-%Y or %m-%d-%Y"),
        ("id,value\na,31/01/24\n", date, {}, "two digits.*--date-format"),
        ("id,value\na,1/13/24\n", date, {"date_format": "%d/%m/%y"}, "not a date in the format"),
        ("id,value\na,1\n", date, {"date_format": "DD/MM/YYYY"}, "as in %d/%m/%y"),
        ("id^value\na^1\n", int, {}, "--column value=HEADER or --delimiter"),
        ("Value ($),Value (%)\n1,2\n", int, {}, r"--column 'value=Value \(%\)'"),
        ("value\n1\n", int, {"columns": {"valeu": "value"}}, "doesn't take"),
        ("value\n1\n", int, {"columns": {"value": "net"}}, "no column 'net'"),
        ("value\n1\n", int, {"table": "orders"}, "for a SQLite file"),
    ],
)
async def test_what_has_two_readings_is_refused_with_the_flag_that_settles_it(read, text, kind, options, said):
    with pytest.raises(jalon.InvalidInput, match=said):
        await read(text, kind, **options)
    assert SEEN == []


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("id,value,amount\n1,A,10\n2,B,20\n,Total,30\n", "AB"),
        ("value,amount\nA,10\nB,20\nTotal,30\n,\nSource: our books,\nDraft\n", "AB"),
        ("amount,value\n$10,A\n$20,B\n$30,Subtotal\n$5,C\n$7,D\n$12,Subtotal\n$42,Grand Total\n", "ABCD"),
        ("value,amount\nAll in total,35\nA,10\nB,20\nC,5\n", "ABC"),
        ("id,value\n1,A\n2,B\n3,Total\n4,C\n", "ABTotalC"),
        ("value,amount\nA,10\nTotal,10\nB,5\n", "ATotalB"),
        ("value,amount\nA,10\nB,20\nTotal,31\nC,\n", "ABTotalC"),
        ("value,amount\nA,10\nEast Total,10\nB,5\nC,7\nWest Total,12\nGrand Total,22\n", "ABC"),
        ("value,n\nA,5\nB,7\nW Total,12\nC,10\nE Total,10\nD,3\nE,4\nN Total,7\nGrand Total,29\n", "ABCDE"),
        ("value,amount\nA,50\nTotal Wine,50\nB,5\nTotal,105\n", "ATotal WineB"),
        ("value,amount\nA,10.33\nB,20.33\nC,30.33\nTotal refunds for the period 1 May to 31 May,61.00\n", "ABC"),
        ("value,amount\nA,10\nB,25\nTOTAL_ALL,35\nVAT 20%,7\nCount,2\n", "AB"),
        ("value,amount\nA,10\nB,25\n合計,35\n", "AB"),
        ("value,amount\nA,1\nB,2\nTotal,3\n", "AB"),
        ("value,amount\nA,10\nB,25\nSubtotal,35\nC,7\n", "ABC"),
        ("id,value,amount\n1,A,10\n2,B,25\n3,Total,7\n", "ABTotal"),
    ],
)
async def test_totals_and_the_notes_after_them_are_bad_rows_but_a_company_is_not(read, text, values):
    assert "".join(await read(text, str, skip_invalid=True)) == values


async def test_a_row_that_only_looks_like_a_total_can_be_said_to_be_data(read):
    with pytest.raises(jalon.InvalidInput, match="--no-totals"):
        await read(text := "value,amount\nA,50\nTotal Wine,50\n", str)
    assert await read(text, str, no_totals=True) == ["A", "Total Wine"]


async def test_a_flag_that_would_make_rows_run_again_is_refused_and_one_that_adds_rows_is_not(read):
    text, how = "id,value\na,2024-05-06\nb,01/02/24\n", {"name": "dues"}
    assert await read(text, date, skip_invalid=True, **how) == [date(2024, 5, 6)]
    assert await read(text, date, date_format="%d/%m/%y", **how) == [date(2024, 2, 1)]
    with pytest.raises(jalon.InvalidInput, match="differed in --date-format, so 1 of its rows"):
        await read(text, date, date_format="%m/%d/%y", **how)
    assert await read(text, date, date_format="%m/%d/%y", rerun_changed=True, **how) == [date(2024, 1, 2)]


PENGUINS = """
    @jalon.workflow
    async def main(id: int, body_mass_g: int | None = None, island: str = "") -> int | None:
        probe.mark(str(id))
        return body_mass_g
"""


@pytest.mark.parametrize("flags", [["-q"], ["-q", "--json"], []])
def test_an_optional_argument_with_no_column_is_told_once_even_when_quiet(project, flags):
    project.write(PENGUINS)
    (project.folder / "rows.csv").write_text("id,Body Mass (g),Where\n1,3750,Dream\n")
    command = ("batch", "flow.py:main", "rows.csv", "--out", "out.csv", *flags)
    assert project.jalon(*command).stderr.count("no column for 'island'") == 1
    assert ",done,3750," in (project.folder / "out.csv").read_text()
    assert "warning" not in project.jalon(*command, "--name=other", "--column", "island=Where").stderr


@jalon.workflow
async def weigh(id: int, body_mass_g: int | None = None) -> None:
    SEEN.append(body_mass_g)


async def test_a_batch_of_the_first_release_reads_headers_as_it_did_and_so_runs_no_row_again(
    world, tmp_path, monkeypatch
):
    SEEN.clear()
    (file := tmp_path / "rows.csv").write_text("id,Body Mass (g)\n1,3750\n")
    async with world.engine() as engine:
        with monkeypatch.context() as first_release:
            first_release.setattr(identity, "with_naming", lambda reader, spec: spec)
            await engine.batch(weigh, file)
        await engine.prune("0s")
        assert "Body Mass (g)" in (await engine.batch(weigh, file)).warnings[0]
    assert SEEN == [None]


@dataclasses.dataclass
class Order:
    id: int
    amount: Decimal
    note: str = ""


@jalon.workflow
async def bill(order: Order) -> float:
    if order.id == 13:
        raise ValueError("unlucky")
    SEEN.append(order)
    return float(order.amount) * 2


@pytest.fixture
def shop_db(tmp_path):
    SEEN.clear()
    sql(
        db := tmp_path / "shop #1?.db", 'CREATE TABLE "my orders" (id INTEGER PRIMARY KEY AUTOINCREMENT, amount, State)'
    )
    sql(db, """INSERT INTO "my orders" VALUES (1, 2.5, '007'), (2, '1.10', NULL), (13, 3, 'x')""")
    return db


async def test_a_table_is_read_and_its_results_are_written_beside_it_with_types(world, shop_db):
    before = sql(shop_db, 'SELECT * FROM "my orders"')
    async with world.engine() as engine:
        for _ in range(2):
            await engine.batch(bill, shop_db, out=shop_db)
    assert len(SEEN) == 2 and sql(shop_db, 'SELECT * FROM "my orders"') == before
    assert [row[1:3] for row in sql(shop_db, "PRAGMA table_info(results)")][:5] == [
        ("id", "INTEGER"),
        ("amount", "TEXT"),
        ("State (input)", "TEXT"),
        ("state", "TEXT"),
        ("result", "REAL"),
    ]
    assert [row[:5] for row in sql(shop_db, "SELECT * FROM results")] == [
        (1, "2.5", "007", "done", 5.0),
        (2, "1.1", None, "done", 2.2),
        (13, "3", "x", "error", None),
    ]


async def test_a_query_keeps_its_order_and_can_change_nothing(world, shop_db, tmp_path):
    sql(shop_db, "CREATE TABLE other (x)")
    content, out = shop_db.read_bytes(), tmp_path / "new.sqlite"
    async with world.engine() as engine:
        for options, said in (
            ({}, "has 2 tables. Choose with --table or --sql, among: my orders, other"),
            ({"table": "orders"}, "no table 'orders'"),
            ({"sql": 'DELETE FROM "my orders" RETURNING *'}, "readonly"),
            ({"sql": f"VACUUM INTO '{tmp_path}/copy'"}, "authoriz"),
            ({"sql": "SELEC 1"}, "syntax error"),
        ):
            with pytest.raises(jalon.InvalidInput, match=said):
                await engine.batch(bill, shop_db, **options)
        query = "SELECT id, amount FROM \"my orders\" WHERE id < 9 UNION SELECT 'bad', 1 ORDER BY 1 DESC"
        await engine.batch(bill, shop_db, sql=query, out=out, skip_invalid=True)
    assert sql(out, "SELECT id, state FROM results") == [("bad", "skipped"), (2, "done"), (1, "done")]
    assert sql(out, "PRAGMA table_info(results)")[0][2] == "INTEGER"
    assert shop_db.read_bytes() == content and not (tmp_path / "copy").exists()


async def test_reading_a_database_that_the_program_has_open_costs_it_no_lock(world, shop_db):
    with closing(sqlite3.connect(shop_db, isolation_level=None)) as ours:
        ours.execute("PRAGMA journal_mode=wal")
        ours.execute('DELETE FROM "my orders" WHERE id = 13')
        async with world.engine() as engine:
            await engine.batch(bill, shop_db, out=shop_db)
        # A process that finds itself the last to have it open removes the log, from under any that has lost its lock.
        visit = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); db.execute('PRAGMA table_info(x)'); db.close()"
        await (await asyncio.create_subprocess_exec(sys.executable, "-c", visit, shop_db)).wait()
        assert shop_db.with_name(f"{shop_db.name}-wal").exists() and len(SEEN) == 2


async def test_the_rows_of_another_table_dont_pass_for_those_that_ran(world, shop_db):
    async with world.engine() as engine:
        await engine.batch(bill, shop_db)
        sql(shop_db, 'CREATE TABLE june AS SELECT * FROM "my orders"')
        await engine.batch(bill, shop_db, table="MY ORDERS")
        with pytest.raises(jalon.InvalidInput, match=r"is of the table my orders\. Give june a --name"):
            await engine.batch(bill, shop_db, table="june")
    assert len(SEEN) == 2


async def test_an_out_that_would_lose_something_is_refused_before_any_row_runs(world, shop_db, tmp_path):
    sql(theirs := tmp_path / "theirs.db", "CREATE TABLE Results (score)")
    (text := tmp_path / "text.db").write_text("not a database, and long enough to tell " * 9)
    async with jalon.Engine(other := tmp_path / "other.db"):
        pass
    async with world.engine() as engine:
        for out, said in ((world.db, "journal"), (other, "journal"), (theirs, "of its own"), (text, "not a database")):
            with pytest.raises(jalon.InvalidInput, match=said):
                await engine.batch(bill, shop_db, out=out)
        assert (await engine.verify()).ok and SEEN == []


def test_a_kill_while_results_are_written_leaves_the_earlier_ones_whole(project):
    project.write("""
        import sqlite3

        @jalon.workflow
        async def main(id: int) -> int:
            return id

        def connect(*arguments, real=sqlite3.connect, **options):
            connection = real(*arguments, **options)
            if os.path.exists("die") and "out.db" in str(arguments[0]):
                connection.set_trace_callback(lambda sql: "VALUES (3," in sql and os.kill(os.getpid(), 9))
            return connection

        sqlite3.connect = connect
    """)
    command = ("batch", "flow.py:main", "rows.csv", "--out", "out.db", "-q")
    (project.folder / "rows.csv").write_text("id\n2\n1\n")
    project.jalon(*command)
    (project.folder / "rows.csv").write_text("id\n2\n1\n3\n")
    project.touch("die")
    project.jalon(*command, code=-9)
    assert sql(project.folder / "out.db", "SELECT result FROM results") == [(2,), (1,)]


@jalon.workflow
async def echo(text: str, count: int = 0) -> str:
    return text


async def test_text_stays_text_in_a_sheet(world, tmp_path):
    texts = ["=1+1", "007", "#N/A", "@x", "a\x01b", "_x0041_", "x" * 40_000]
    rows = [{"text": text, "count": 10**17 if text == "007" else 5} for text in texts]
    async with world.engine() as engine:
        await engine.batch(echo, rows, name="texts", out=tmp_path / "out.xlsx")
    _, *cells = openpyxl.load_workbook(tmp_path / "out.xlsx")["results"].iter_rows()
    assert {row[3].data_type for row in cells} == {"s"} and [row[1].value for row in cells[:2]] == [5, str(10**17)]
    assert [row[3].value for row in cells[:5]] == [*texts[:4], "a_x0001_b"]
    assert len(cells[6][3].value) == 32_767 and "cut short" in cells[6][3].value


async def test_an_amount_is_a_number_in_a_sheet_unless_that_would_change_it(world, tmp_path):
    rows = [{"id": 1, "amount": "$1,200.10"}, {"id": 2, "amount": "0.12345678901234567"}]
    async with world.engine() as engine:
        await engine.batch(bill, rows, name="amounts", out=tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx")["results"]["B"]
    assert [cell.value for cell in cells] == ["amount", 1200.1, "0.12345678901234567"]


class AsTuple(NamedTuple):
    id: int
    amount: Decimal


class AsModel(pydantic.BaseModel):
    id: int
    amount: Decimal


async def test_any_iterable_of_dicts_or_records_is_the_same_batch(world, shop_db):
    async def coming():
        yield {"id": 1, "amount": "1.234"}

    amount = Decimal("1.234")
    with closing(sqlite3.connect(shop_db)) as connection:
        connection.row_factory = sqlite3.Row
        cursor = connection.execute("SELECT 1 AS id, 1.234 AS amount")
        async with world.engine() as engine:
            for rows in (
                [Order(1, amount)],
                iter([AsTuple(1, amount)]),
                [AsModel(id=1, amount=amount)],
                cursor,
                coming(),
            ):
                assert (await engine.batch(bill, rows, name="orders")).counts["done"] == 1
            assert (await engine.batch(bill, [Order(1, amount)], name="commas", decimal=",")).counts["done"] == 1
            assert (await engine.batch(bill, [], name="none")).state == "done"
    assert [Order(1, amount)] * 2 == SEEN


@pytest.mark.parametrize(
    ("rows", "name", "said"),
    [
        ([{"id": 1}], None, "need a name"),
        ({"id": 1}, "a", "an iterable of dicts or records"),
        ([{"id": 1, "amount": 1}, (2, 3)], "a", r"Row 2 is \(2, 3\)"),
        ([{"id": 1, "amount": float("nan")}], "a", "Row 1 can't be stored"),
        ([{"id": 1, "amount": 1, "note": pydantic.SecretStr("x")}], "a", "holds a secret"),
        ([{"id": 1, "amount": 1, None: ["200"]}], "a", "more cells than there are columns"),
        ([{"id": "one", "amount": 1}], "a", "In the input, 1 row has a problem"),
    ],
)
async def test_rows_that_cant_be_used_are_named(world, rows, name, said):
    async with world.engine() as engine:
        with pytest.raises(jalon.InvalidInput, match=said):
            await engine.batch(bill, rows, name=name)
        assert await engine.runs(all=True) == []

"""A journal of an earlier format becomes one of the latest when it is opened: whole, or not at all."""

import re
import sqlite3
from contextlib import closing

import psycopg
import pytest
from formats.restoring import HERE, on_both_stores, restore
from support.postgres import query
from support.project import KILLED

import jalon
from jalon.journal.locks import Locks, new_owner_name

pytestmark = on_both_stores

ENTRIES = "SELECT run_id, seq, body, hash FROM entries ORDER BY run_id, seq"
POSTGRES_SCHEMA = """
    SELECT table_name || '.' || column_name, concat_ws(' ', data_type, is_nullable, column_default, collation_name)
    FROM information_schema.columns WHERE table_schema = 'jalon'
    UNION ALL SELECT indexname, indexdef FROM pg_indexes WHERE schemaname = 'jalon' ORDER BY 1
"""
# It dies when the migration has made every change but its last.
DYING = """
    import sqlite3, psycopg
    from jalon.journal.sqlite import database

    def connect(path, real=database.connect):
        connection = real(path)
        connection.set_trace_callback(lambda sql: "user_version =" in sql and probe.die_once())
        return connection

    def execute(self, sql, *more, real=psycopg.Connection.execute, **options):
        if isinstance(sql, bytes) and b"UPDATE format" in sql:
            real(self, sql.partition(b"UPDATE format")[0])
            probe.die_once()
        return real(self, sql, *more, **options)

    database.connect, psycopg.Connection.execute = connect, execute
    jalon.Client().runs()
"""


@pytest.fixture
def old(project, url):
    """The project's journal is as format 1 left it. No code of today's has touched it."""
    file = restore("v1", project.folder)
    if url:
        query(url, (HERE / "v1_postgres.sql").read_text())
        with closing(sqlite3.connect(file)) as source, psycopg.connect(url, options="-c search_path=jalon") as copy:
            for table in ("runs", "entries", "requests", "inbox"):
                rows = source.execute(f"SELECT * FROM {table}")
                columns = [column[0] for column in rows.description]
                insert = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join(['%s'] * len(columns))})"
                copy.cursor().executemany(insert, rows)
            copy.execute("SELECT setval(pg_get_serial_sequence('runs', 'number'), max(number)) FROM runs")
        file.unlink()
    return project


def shape_of(project):
    if isinstance(project.db, str):
        return project.query("SELECT version FROM format"), project.query(POSTGRES_SCHEMA)
    return project.query("PRAGMA user_version"), project.query("SELECT name, sql FROM sqlite_master ORDER BY 1")


def test_the_upgrading_pages_trial_leaves_it_alone_and_its_check_migrates_it(old):
    page = (HERE.parents[1] / "docs/upgrading.md").read_text()
    trial, verify, *_ = (line.split() for line in re.findall(r"^ +new/bin/jalon (.*)", page, re.MULTILINE))
    with closing(sqlite3.connect(old.folder / "trial.db")) as copy:
        copy.executescript((HERE / "v1/journal.sql").read_text())
    old.jalon(*trial)
    assert shape_of(old)[0] == [(1,)]
    old.jalon(*verify)
    assert shape_of(old)[0] == [(2,)]


def test_a_kill_leaves_it_as_it_was_and_the_next_to_open_it_migrates_it_with_its_chains_unchanged(old, store, request):
    shape, entries = shape_of(old), old.query(ENTRIES)
    old.write(DYING, "dying.py")
    old.python("dying.py", code=KILLED)
    assert shape_of(old) == shape and shape[0] == [(1,)]

    for process in [old.spawn("workflows") for _ in range(4)]:
        old.finish(process)
    shape = shape_of(old)
    assert old.query(ENTRIES) == entries and old.json("verify")["ok"]
    old.jalon("signal", "signal", "awaited", "2", "--key", "event-1")
    assert old.json("resume", "signal", "--no-wait")["result"] == [1, 2, 3]

    old.db = request.getfixturevalue("server").new_database() if store == "postgres" else old.folder / "new.db"
    with jalon.Client(old.db) as client:
        client.runs()
    assert shape_of(old) == shape


def test_it_is_refused_while_an_older_jalon_has_a_run_live(old, store):
    shape, owner, locks = shape_of(old), new_owner_name(), Locks(old.folder / "journal.db.locks")
    if store == "postgres":
        old.query(f"INSERT INTO owners VALUES ('{(owner := f'1@elsewhere/{owner}')}', now(), '1 hour')")
    else:
        locks.hold(owner)
    old.query(f"UPDATE runs SET owner = '{owner}' WHERE id = 'interrupted'")
    said = " ".join(old.jalon("workflows", code=1).stderr.split())
    assert "an older Jalon still has runs live in it" in said and shape_of(old) == shape

    old.query("UPDATE owners SET lease = '0'") if store == "postgres" else locks.disown()
    assert old.json("workflow", "interrupted")["reason"] == "interrupted"


def test_a_journal_of_format_2_has_the_shape_of_a_new_one_once_it_is_opened(project, url, request):
    if url:
        query(url, (HERE / "v2_features/postgres.sql").read_text())
    else:
        restore("v2_features", project.folder)
    entries = project.query(ENTRIES)
    project.jalon("workflows")
    shape = shape_of(project)
    assert project.query(ENTRIES) == entries

    project.db = request.getfixturevalue("server").new_database() if url else project.folder / "new.db"
    with jalon.Client(project.db) as client:
        client.runs()
    assert shape_of(project) == shape

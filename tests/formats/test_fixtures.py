"""The stored journals stay as they were released, hold all that a journal can, and tell nothing of their making."""

import re
import sqlite3
from contextlib import closing
from hashlib import sha256

import pytest
from formats.restoring import HERE

from jalon.journal.format.entries import _KINDS, FORMAT_VERSION
from jalon.journal.sqlite.schema import migrate
from jalon.statemachine.testing.clock import START

FILES = {str(file.relative_to(HERE)): file for file in sorted(HERE.rglob("*.sql"))}
TABLES = "SELECT name FROM sqlite_master WHERE type = 'table'"


def selected(query):
    """From the SQLite journals of format 2 and later. A later format need only bring what it adds."""
    found = set()
    for name in (name for name in FILES if name.endswith("/journal.sql") and not re.match(r"v1[_/]", name)):
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.executescript(FILES[name].read_text())
            found.update(query(connection))
    return found


def test_no_released_journal_has_changed():
    """If this fails, restore the file. Only a new file gets a new line, from `sha256sum`."""
    pinned = {name: digest for digest, name in map(str.split, (HERE / "released.sha256").read_text().splitlines())}
    assert {name: sha256(file.read_bytes()).hexdigest() for name, file in FILES.items()} == pinned


def test_every_format_has_a_journal():
    for version in range(1, FORMAT_VERSION + 1):
        assert f"PRAGMA user_version = {version};" in FILES[f"v{version}/journal.sql"].read_text()


def test_every_kind_of_entry_is_in_a_journal():
    stored = selected(lambda db: (tag for (tag,) in db.execute("SELECT json_extract(body, '$.type') FROM entries")))
    assert stored == {kind.__struct_config__.tag for kind in _KINDS}


def test_every_table_has_rows_in_a_journal():
    def filled(db):
        return [name for (name,) in db.execute(TABLES).fetchall() if db.execute(f"SELECT 1 FROM {name}").fetchone()]

    with closing(sqlite3.connect(":memory:")) as new:
        migrate(new)
        assert {name for (name,) in new.execute(TABLES)} - selected(filled) == set()


@pytest.mark.parametrize("name", FILES)
def test_it_tells_no_path_user_host_or_time_of_where_it_was_made(name):
    text = FILES[name].read_text()
    # A permission rule's path starts at its project, as in `Edit(/notes.txt)`.
    assert not re.findall(r"(?<![\w(])/(?!goal |dev/null)[a-zA-Z].{20}", text)
    assert set(re.findall(r'"(?:by|user)":"(.*?)"', text)) <= {"operator", "Ada"}
    assert set(re.findall(r"(?:owner-\d+-\w+@|process \d+ on |://)([\w.]+)", text)) <= {"elsewhere"}
    assert all(int(at) >= START for at in re.findall(r'"at":(\d+)', text))
    # The workflows of `v1_values` name a day themselves.
    assert set(re.findall(r"\b(202\d-\d\d-\d\d)[T ]", text)) <= {"2026-07-01"}

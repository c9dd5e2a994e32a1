"""Copying a journal between databases of either kind. Entries keep their exact bytes, so their hashes stay valid."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, Final

from jalon.journal import search
from jalon.journal.backend import GONE, Database
from jalon.journal.errors import JournalError
from jalon.journal.limiters import tables as limiters
from jalon.journal.maintenance.base import MAINTENANCE_LOCK

# The columns to copy from each table, and their order. The copy gives the rows new numbers, in that order.
_TABLES: Final = {
    "runs": (
        "id, name, workflow, state, reason, error, final, created_at, updated_at, wake_at, seq, head, owner, epoch,"
        " key_id, batch, pass_of, result_seq, served, version, tags, status, last_chunk, has_chunks,"
        " priority, starts_at, debounce, cost, has_cancel",
        "number",
    ),
    "entries": ("run_id, seq, body, hash", "rowid"),
    "pruned": ("seq, run_id, body, hash", "seq"),
    "requests": ("run_id, id, seq, state, answer, subject", "run_id, id"),
    "inbox": ("run_id, body", "number"),
    "plans": ("batch, number, pass_id, data", "batch, number"),
    "tags": ("run_id, name, value, number", "run_id, name"),
    "tokens": ("key, hash, body", "key"),
    "signal_keys": ("run_id, key", "run_id, key"),
    "chunks": ("run_id, number, path, step, attempt, value", "run_id, number"),
    "served": ("workflow, version, number, body", "workflow, version"),
    "endings": ("run_id, seq, at", "run_id, seq"),
    **{table: (columns, "1") for table, columns in limiters.TABLES.items()},
}
_ROWS_AT_ONCE: Final = 200


def copy_journal(source: Database, copy: Database, raise_if_cancelled: Callable[[], None]) -> int:
    """Copy all of `source` or nothing, with no live owners, and count the runs. `source` must be in a transaction."""
    with copy.writing():
        copy.lock_name(MAINTENANCE_LOCK)
        if any(copy.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone() for table in ("runs", "entries", "pruned")):
            raise JournalError(f"The journal {copy.location} has runs already. Name a new or empty one.")
        # An engine may have served the empty journal.
        for table in ("served", *limiters.TABLES):
            copy.execute(f"DELETE FROM {table}")
        for query, insert in _statements():
            for rows in _pages(source, query):
                raise_if_cancelled()
                copy.executemany(insert, rows)
        # A tag holds its run's number, and so does the ticket of a run's own workflow.
        renumber = "SET number = coalesce((SELECT number FROM runs WHERE id = run_id), 0)"
        copy.execute(f"UPDATE tags {renumber}")
        copy.execute(f"UPDATE tickets {renumber} WHERE place = '/'")
        copy.execute("UPDATE runs SET owner = ? WHERE owner IS NOT NULL", (GONE,))
        return int(copy.execute("SELECT count(*) FROM runs").fetchone()[0])


def _statements() -> Iterator[tuple[str, str]]:
    """For each table, what selects its rows and what inserts one."""
    for table, (columns, order) in _TABLES.items():
        marks = ", ".join("?" for _ in columns.split(","))
        # Someone who has a token for the empty journal keeps that one.
        rest = " ON CONFLICT DO NOTHING" if table == "tokens" else ""
        insert = f"INSERT INTO {table} ({columns}) VALUES ({marks}){rest}"
        yield f"SELECT {columns} FROM {table} ORDER BY {order}", insert
    texts, marks = (", ".join(parts) for parts in (search.COLUMNS, "?" * len(search.COLUMNS)))
    yield (
        f"SELECT {', '.join(f'run_texts.{it}' for it in search.COLUMNS)}, id FROM runs JOIN run_texts USING (number)",
        f"INSERT INTO run_texts (number, {texts}) SELECT number, {marks} FROM runs WHERE id = ?",
    )


def _pages(source: Database, query: str) -> Iterator[list[Any]]:
    with source.explaining_errors():
        rows = source.stream(query)
        while page := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            yield page

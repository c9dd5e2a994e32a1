"""What a journal's schema and indexes should hold, found by running the code that writes them on a scratch database."""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any, Final

from jalon.journal.backend import Executor, select
from jalon.journal.format import entries as e
from jalon.journal.lease import ChainedEntry
from jalon.journal.maintenance.chain_check import Finding
from jalon.journal.rows import InboxMessage
from jalon.journal.store.projections import INDEXED, SIDE_TABLES, index_creation, index_entry, index_message

Row = dict[str, Any]
# A table, index or trigger that is missing or changed, with the statements that repair it, if any can.
Fault = tuple[Finding, list[str]]

# A run's owner, its place in the list and its count of chunks can't be derived from its entries.
_NOT_DERIVED: Final = ("number", "owner", "epoch", "last_chunk", "has_chunks")
_IRREPLACEABLE: Final = ("entries", "pruned")


class IndexRows:
    """The rows that one run has in the tables of `db` that are derived from its entries."""

    def __init__(self, db: Executor, run_id: str) -> None:
        self.run = next(iter(select(db, "SELECT * FROM runs WHERE id = ?", (run_id,))), {})
        self.others = {
            (table, row[key]): row
            for table, key in SIDE_TABLES.items()
            for row in select(db, f"SELECT * FROM {table} WHERE run_id = ?", (run_id,))
        }
        for row in select(db, "SELECT run_texts.* FROM runs JOIN run_texts USING (number) WHERE id = ?", (run_id,)):
            self.others["run_texts", run_id] = row
        # A tag or a text has its run's number, which differs between databases, so only a difference is kept.
        for numbered in (row for row in self.others.values() if "number" in row):
            numbered["number"] -= self.run.get("number", 0)
        for column in _NOT_DERIVED:
            self.run.pop(column, None)

    def differ_from(self, derived: "IndexRows") -> str | None:
        """Describe the first difference, if there is one."""
        pairs = [("its row in `runs`", self.run, derived.run)]
        for place in derived.others | self.others:
            what = "the row of {1} in `{0}`".format(*place)
            pairs.append((what, self.others.get(place, {}), derived.others.get(place, {})))
        for what, found, expected in pairs:
            if bool(found) != bool(expected):
                return f"{what} is {'extra' if found else 'missing'}"
            for column, value in expected.items():
                if found.get(column) != value:
                    return f"{what} has {column} {_show(found.get(column))}, and the entries give {_show(value)}"
        return None


def derive_rows(
    scratch: Connection, run_id: str, links: Sequence[ChainedEntry], inbox: Sequence[InboxMessage]
) -> IndexRows:
    """Compute a run's rows. The inbox counts too, since an answer closes its request as soon as it is accepted."""
    scratch.execute("BEGIN")
    try:
        if links:
            created, last = links[0].entry, links[-1]
            assert isinstance(created, e.RunCreated)
            index_creation(scratch, run_id, created, last.hash)
            scratch.execute("UPDATE runs SET seq = ?, updated_at = ?", (last.seq, last.entry.at))
        for link in links:
            if type(link.entry) in INDEXED:
                index_entry(scratch, run_id, link)
        for item in inbox:
            index_message(scratch, run_id, item.message)
        return IndexRows(scratch, run_id)
    finally:
        scratch.execute("ROLLBACK")


def missing(kind: str, name: str, statement: str) -> Fault:
    finding = Finding("schema", f"The {kind} {name} is missing from the journal.")
    return finding, [] if name in _IRREPLACEABLE else [statement]


def changed(kind: str, name: str, *statements: str) -> Fault:
    return Finding("schema", f"The {kind} {name} was changed."), list(statements)


def lost_columns(table: str, columns: set[str]) -> Fault:
    return Finding("schema", f"The table {table} has lost {', '.join(sorted(columns))}."), []


def foreign_trigger(name: str, drop: str) -> Fault:
    return Finding("schema", f"The trigger {name} is not Jalon's, and could alter what is stored."), [drop]


def column_names(db: Connection, table: str) -> set[str]:
    return {name for (name,) in db.execute("SELECT name FROM pragma_table_info(?)", (table,))}


def _show(value: object) -> str:
    return "none" if value is None else value.hex() if isinstance(value, bytes) else f"{value!r:.200}"

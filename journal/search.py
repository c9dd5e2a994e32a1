"""The text by which runs and requests are found.

It is folded here and stored, since neither database ignores case in every alphabet. A run's text is in a table of its
own, under the run's number, so that the row which each commit rewrites stays small.
"""

import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from hashlib import sha256
from typing import Final

import msgspec
from msgspec import Raw

from jalon.journal.backend import Executor, without_nul
from jalon.journal.format import entries as e

# Of each input, subject and error.
MOST_BYTES: Final = 100_000
COLUMNS: Final = ("names", "input", "status", "error", "cause")
# The tables that the migration from format 1 reads or alters.
FORMAT_1_TABLES: Final = ("entries", "runs", "requests")
# JSON's punctuation counts as a space, so that `customer=17` finds {"customer": 17}.
_PUNCTUATION: Final = str.maketrans(dict.fromkeys('"{}[]:,=\\\0', " "))
_ESCAPE: Final = re.compile(r"\\[\\nrt]")
_TERM: Final = re.compile(r'"[^"]+"(?!\S)|\S+')
# What differs from row to row in errors that have one cause. A status code is no such thing.
_PARTICULARS: Final = re.compile(r"'[^']*'|\"[^\"]*\"|(?<!\S)(?<!HTTP )(?<!status )(?<!Errno )\S*[\d@/]\S*")
_OF_RUN: Final = "number = (SELECT number FROM runs WHERE id = ?)"
# A request's text, given its subject and its run's id: it is also found by the names that are shown with it.
WITH_NAMES: Final = f"? || coalesce((SELECT names FROM run_texts WHERE {_OF_RUN}), '')"
_ROWS_AT_ONCE: Final = 1000


def fold(text: str) -> str:
    """Each word is between spaces, so that whole words can be looked for."""
    if not text.isascii():
        # Turkish has two more kinds of i, which casefold() keeps apart from the usual one.
        text = unicodedata.normalize("NFKC", text).casefold().replace("i\u0307", "i").replace("\u0131", "i")
        text = _straighten(text)
    return " ".join(["", *text.lower().translate(_PUNCTUATION).split(), ""])


def _straighten(text: str) -> str:
    """Phones and word processors curl their quotes."""
    return text.replace("\u2019", "'").replace("\u2018", "'").replace("\u201c", '"').replace("\u201d", '"')


def fold_json(data: Raw | bytes) -> str:
    text = str(memoryview(data)[:MOST_BYTES], "utf-8", "ignore")
    return fold(_ESCAPE.sub(" ", text) if "\\" in text else text)


def terms_of(query: str) -> list[str]:
    """What a text must have: each word even inside another, but `a=b` and a quotation as whole words."""
    given = _TERM.findall(_straighten(query))
    found = (fold(it) if it[0] == it[-1] == '"' or "=" in it[1:-1] else fold(it).strip() for it in given)
    terms = list(dict.fromkeys(filter(str.strip, found)))
    # Punctuation alone must not find everything.
    return terms or without_nul(query).split()


def cause_of(error: str) -> str:
    """A digest that errors share if they differ only in their particulars, such as numbers and quoted names."""
    return sha256(_PARTICULARS.sub("", error[:500]).encode(errors="replace")).hexdigest()[:12]


def index_run(db: Executor, run_id: str, created: e.RunCreated) -> None:
    row = f"{created.row.batch} {created.row.key}" if created.row else ""
    names = fold(f"{created.workflow} {created.name or ''} {row}")
    # The row of a run whose own row was lost may still be here.
    db.execute(
        "INSERT INTO run_texts (number, names, input) SELECT number, ?, ? FROM runs WHERE id = ? ON CONFLICT (number)"
        " DO UPDATE SET names = excluded.names, input = excluded.input, status = '', error = '', cause = ''",
        (names, _input_text(run_id, created, created.input), run_id),
    )


def _input_text(run_id: str, created: e.RunCreated, input: Raw) -> str:
    # A batch's row is known by its key. Its id is made of digests, in which any short number could be found.
    words = ["" if created.batch else run_id, *(f"{name} {value}" for name, value in created.tags.items())]
    return f"{fold(' '.join(words))}\n{fold_json(input)}"


def index_input(db: Executor, run_id: str, input: Raw) -> None:
    kept = "substr(input, 1, instr(input, ?))"
    db.execute(f"UPDATE run_texts SET input = {kept} || ? WHERE {_OF_RUN}", ("\n", fold_json(input), run_id))


def index_status(db: Executor, run_id: str, status: Raw) -> None:
    db.execute(f"UPDATE run_texts SET status = ? WHERE {_OF_RUN}", (fold_json(status), run_id))


def index_error(db: Executor, run_id: str, error: str | None) -> None:
    values = ("", "") if error is None else (fold(error[:MOST_BYTES]), cause_of(error))
    db.execute(f"UPDATE run_texts SET error = ?, cause = ? WHERE {_OF_RUN}", (*values, run_id))


def unindex_run(db: Executor, run_id: str) -> None:
    db.execute(f"DELETE FROM run_texts WHERE {_OF_RUN}", (run_id,))


def index_format_1(db: Executor, lost_tables: Collection[str]) -> None:
    """Derive what format 1 didn't. A lost table, or an entry that can't be read, is left for `verify` to report."""
    if "entries" not in lost_tables and "runs" not in lost_tables:
        _index_runs(db)
        if "requests" not in lost_tables:
            _index_requests(db)


def _index_runs(db: Executor) -> None:
    query = (
        "SELECT number, id, error, CAST(body AS BLOB) FROM runs JOIN entries ON run_id = id AND entries.seq = 1"
        f" WHERE number > ? ORDER BY number LIMIT {_ROWS_AT_ONCE}"
    )
    number = -1
    while rows := db.execute(query, (number,)).fetchall():
        for _, run_id, error, body in rows:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                index_run(db, run_id, msgspec.json.decode(body, type=e.RunCreated))
            if error is not None:
                index_error(db, run_id, error)
        number = rows[-1][0]
    cancel = '{"type":"cancel_requested"'
    cancelled = f"SELECT run_id FROM entries WHERE substr(body, 1, {len(cancel)}) = ?"
    db.execute(f"UPDATE runs SET has_cancel = 1 WHERE id IN ({cancelled})", (cancel,))


def _index_requests(db: Executor) -> None:
    query = "SELECT CAST(body AS BLOB) FROM entries WHERE run_id = ? AND seq = ?"
    update = f"UPDATE requests SET subject = {WITH_NAMES} WHERE run_id = ? AND seq = ?"
    for key in db.execute("SELECT run_id, seq FROM requests WHERE state = 'open'").fetchall():
        for (body,) in db.execute(query, key).fetchall():
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                text = fold_json(msgspec.json.decode(body, type=e.RequestOpened).subject)
                db.execute(update, (text, key[0], *key))

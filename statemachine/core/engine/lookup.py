"""Reading runs from the journal, with an error for the user if the one that they name is not there."""

from jalon.journal.backend import NO_LIMIT
from jalon.journal.queries import listing
from jalon.journal.rows import RunRow, Snapshot
from jalon.journal.store.reader import Reader
from jalon.statemachine.core.errors import InvalidInput, Refused, UnknownRun
from jalon.statemachine.core.state.history import History, fold
from jalon.statemachine.core.text import storable_text
from jalon.statemachine.core.views.run import RunSummary, label_of


def read_id(given: object) -> str:
    if not isinstance(given, str):
        raise InvalidInput(f"A run's id is text, not {given!r:.80}. If it is a number or a UUID, give str(id).")
    return storable_text(given)


def require_run(reader: Reader, run_id: str) -> RunRow:
    if row := reader.run(read_id(run_id)):
        return row
    raise UnknownRun(f"There is no run {run_id!r} in {reader.location}. List them with: jalon workflows --all")


def require_unended(reader: Reader, run_id: str) -> RunRow:
    row = require_run(reader, run_id)
    if row.final:
        raise Refused(f"Run {run_id} is over: it is {label_of(row.state, row.reason)}.")
    return row


def list_runs(
    reader: Reader, wanted: listing.Filter, now: int, limit: int | None, cursor: str | None, *, newer: bool = False
) -> list[tuple[RunSummary, RunRow]]:
    """The runs just older than the run `cursor`, or just `newer`, nearest first. Their state is the one shown."""
    found: list[tuple[RunSummary, RunRow]] = []
    last, most = None if cursor is None else require_run(reader, cursor).id, NO_LIMIT if limit is None else limit
    while len(found) < most:
        rows = listing.runs(reader, wanted, cursor=last, newer=newer, limit=most)
        listed = ((RunSummary.of(row, now), row) for row in rows)
        found += (each for each in listed if wanted.state in (None, each[0].state))
        if len(rows) < most:
            break
        last = rows[-1].id
    return found[:most]


def fold_snapshot(snapshot: Snapshot) -> History:
    """Fold the inbox's messages too, since an answer counts from the moment that it is accepted."""
    return fold([*snapshot.entries, *(item.message for item in snapshot.inbox)], compact=not snapshot.is_whole)

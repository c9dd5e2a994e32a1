"""Reading one run from the journal, with an error for the user if there is none."""

from jalon.journal.rows import RunRow, Snapshot
from jalon.journal.store.reader import Reader
from jalon.statemachine.core.errors import Refused, UnknownRun
from jalon.statemachine.core.state.history import History, fold
from jalon.statemachine.core.text import storable_text
from jalon.statemachine.core.views.run import label_of


def require_run(reader: Reader, run_id: str) -> RunRow:
    if row := reader.run(storable_text(run_id)):
        return row
    raise UnknownRun(f"There is no run {run_id!r} in {reader.location}. List them with: jalon workflows --all")


def require_unended(reader: Reader, run_id: str) -> RunRow:
    row = require_run(reader, run_id)
    if row.final:
        raise Refused(f"Run {run_id} is over: it is {label_of(row.state, row.reason)}.")
    return row


def fold_snapshot(snapshot: Snapshot) -> History:
    """Fold the inbox's messages too, since an answer counts from the moment that it is accepted."""
    return fold([*snapshot.entries, *(item.message for item in snapshot.inbox)], compact=not snapshot.is_whole)

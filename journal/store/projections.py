"""The `runs` and `requests` tables, as a function of the entries: feeding them in again rebuilds both."""

from jalon.journal.backend import Executor, without_nul
from jalon.journal.format import entries as e
from jalon.journal.format.entries import is_final
from jalon.journal.lease import ChainedEntry

_OF_REQUESTS = (e.RequestOpened, e.RequestAnswered, e.RequestClosed)
INDEXED = frozenset({e.RunClaimed, e.RunParked, e.Transitioned, e.SignalSent, e.CancelRequested, *_OF_REQUESTS})


def index_creation(
    db: Executor, run_id: str, created: e.RunCreated, head: bytes, owner: str | None = None, epoch: int = 0
) -> bool:
    """Give a run its row, before its first entry. False if the id is taken."""
    workflow = without_nul(created.workflow)
    given = (run_id, created.name, workflow, created.at, created.key_id, created.batch, created.pass_of)
    inserted = db.execute(
        "INSERT INTO runs (id, name, workflow, created_at, key_id, batch, pass_of, head, owner, epoch, wake_at,"
        " state, final, seq) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'pending', 0, 0) ON CONFLICT (id) DO NOTHING",
        (*given, head, owner, epoch, created.reserved_until),
    )
    return bool(inserted.rowcount)


def index_entry(db: Executor, run_id: str, link: ChainedEntry) -> None:
    match link.entry:
        case e.Transitioned(path=e.ROOT) as moved:
            _index_state(db, run_id, moved, link.seq)
        case e.RunClaimed():
            db.execute("UPDATE runs SET wake_at = NULL WHERE id = ? AND wake_at IS NOT NULL", (run_id,))
        case e.RunParked(wake_at=wake_at):
            db.execute("UPDATE runs SET wake_at = ? WHERE id = ?", (wake_at, run_id))
        case e.RequestOpened(id=request_id):
            db.execute("INSERT INTO requests VALUES (?, ?, ?, 'open', NULL)", (run_id, request_id, link.seq))
        case e.RequestClosed(id=request_id, how=how):
            db.execute("UPDATE requests SET state = ? WHERE run_id = ? AND id = ?", (how, run_id, request_id))
        case e.RequestAnswered() | e.SignalSent() | e.CancelRequested() as message:
            index_answer(db, run_id, message)
            query = "UPDATE runs SET wake_at = :at WHERE id = :id AND (wake_at IS NULL OR wake_at > :at)"
            db.execute(query, {"at": message.at, "id": run_id})


def index_answer(db: Executor, run_id: str, message: e.Message) -> None:
    """Close a request as soon as its answer is accepted, so that no second one can be.

    The owner may close the request before it journals that answer. The row is the same in either order.
    """
    if isinstance(message, e.RequestAnswered):
        db.execute(
            "UPDATE requests SET state = CASE state WHEN 'open' THEN 'answered' ELSE state END,"
            " answer = ? WHERE run_id = ? AND id = ? AND answer IS NULL",
            (e.encode_entry(message).decode(), run_id, message.id),
        )


def _index_state(db: Executor, run_id: str, moved: e.Transitioned, seq: int) -> None:
    failure = moved.failure
    reason, error = (failure.reason, without_nul(failure.describe())) if failure else (None, None)
    db.execute(
        "UPDATE runs SET state = ?, reason = ?, error = ?, final = ?, result_seq = ? WHERE id = ?",
        (moved.state, reason, error, int(is_final(moved)), seq if moved.state == "done" else None, run_id),
    )

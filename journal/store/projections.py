"""The tables that index runs, as a function of the entries: feeding them in again rebuilds them all."""

import msgspec

from jalon.journal import search
from jalon.journal.backend import Executor, without_nul
from jalon.journal.format import entries as e
from jalon.journal.format.entries import is_final
from jalon.journal.lease import ChainedEntry

_OF_REQUESTS = (e.RequestOpened, e.RequestAnswered, e.RequestClosed)
_OF_FLOW_CONTROL = (e.RunWoken, e.InputReplaced, e.CostRecorded)
INDEXED = frozenset(
    {e.RunClaimed, e.RunParked, e.Transitioned, e.StatusSet, e.SignalSent, e.CancelRequested}
    | {*_OF_REQUESTS, *_OF_FLOW_CONTROL}
)
# The tables besides `runs`. Each has a run's id, and this column to tell that run's rows apart.
SIDE_TABLES = {"requests": "id", "tags": "name", "signal_keys": "key"}


def index_creation(
    db: Executor, run_id: str, created: e.RunCreated, head: bytes, owner: str | None = None, epoch: int = 0
) -> bool:
    """Give a run its row, as of its first entry, whose hash is `head`. False if the id is taken."""
    workflow = without_nul(created.workflow)
    given = (run_id, created.name, workflow, created.at, created.key_id, created.batch, created.pass_of)
    code, tags = (
        created.target.needs or created.target,
        msgspec.json.encode(created.tags).decode() if created.tags else None,
    )
    wake_at, order = (
        created.starts_at or created.reserved_until,
        (created.priority, created.starts_at, created.debounce),
    )
    inserted = db.execute(
        "INSERT INTO runs (id, name, workflow, created_at, key_id, batch, pass_of, head, owner, epoch, wake_at, served,"
        " version, tags, priority, starts_at, debounce, updated_at, state, final, seq)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'pending', 0, 1) ON CONFLICT (id) DO NOTHING",
        (*given, head, owner, epoch, wake_at, code.served_name, code.version, tags, *order, created.at),
    ).rowcount
    if not inserted:
        return False
    search.index_run(db, run_id, created)
    for name, value in created.tags.items():
        db.execute("INSERT INTO tags SELECT id, ?, ?, number FROM runs WHERE id = ?", (name, value, run_id))
    return True


def unindex(db: Executor, run_id: str, *, keeps_run: bool = False) -> None:
    search.unindex_run(db, run_id)
    if not keeps_run:
        db.execute("DELETE FROM runs WHERE id = ?", (run_id,))
    for table in SIDE_TABLES:
        db.execute(f"DELETE FROM {table} WHERE run_id = ?", (run_id,))


def index_entry(db: Executor, run_id: str, link: ChainedEntry) -> None:
    match link.entry:
        case e.Transitioned() as moved:
            if moved.path == e.ROOT:
                _index_state(db, run_id, moved, link.seq)
        case e.RunClaimed(served=None, version=None):
            db.execute("UPDATE runs SET wake_at = NULL WHERE id = ? AND wake_at IS NOT NULL", (run_id,))
        case e.RunClaimed(served=served, version=version):
            changes = "wake_at = NULL, served = coalesce(?, served), version = coalesce(?, version)"
            db.execute(f"UPDATE runs SET {changes} WHERE id = ?", (served, version, run_id))
        case e.StatusSet(value=status):
            db.execute("UPDATE runs SET status = ? WHERE id = ?", (bytes(status).decode(), run_id))
            search.index_status(db, run_id, status)
        case e.RunParked(wake_at=wake_at) | e.RunWoken(at=wake_at):
            db.execute("UPDATE runs SET wake_at = ? WHERE id = ?", (wake_at, run_id))
        case e.InputReplaced(starts_at=starts_at, start_id=start_id, input=input):
            search.index_input(db, run_id, input)
            db.execute("INSERT INTO signal_keys VALUES (?, ?) ON CONFLICT DO NOTHING", (run_id, start_key(start_id)))
            db.execute("UPDATE runs SET wake_at = ?, starts_at = ? WHERE id = ?", (starts_at, starts_at, run_id))
        case e.CostRecorded(amount=amount):
            db.execute("UPDATE runs SET cost = cost + ? WHERE id = ?", (amount, run_id))
        case e.RequestOpened(id=request_id, subject=subject):
            values = (run_id, request_id, link.seq, search.fold_json(subject), run_id)
            db.execute(f"INSERT INTO requests VALUES (?, ?, ?, 'open', NULL, {search.WITH_NAMES})", values)
        case e.RequestClosed(id=request_id, how=how):
            query = "UPDATE requests SET state = ?, subject = NULL WHERE run_id = ? AND id = ?"
            db.execute(query, (how, run_id, request_id))
        case e.RequestAnswered() | e.SignalSent() | e.CancelRequested() as message:
            index_message(db, run_id, message)
            query = "UPDATE runs SET wake_at = :at WHERE id = :id AND (wake_at IS NULL OR wake_at > :at)"
            db.execute(query, {"at": message.at, "id": run_id})
            if isinstance(message, e.CancelRequested):
                db.execute("UPDATE runs SET has_cancel = 1 WHERE id = ?", (run_id,))


def start_key(start_id: str) -> str:
    """A start that joined a run is noted among that run's signal keys, none of which has a line break."""
    return f"start\n{start_id}"


def index_message(db: Executor, run_id: str, message: e.Message) -> None:
    """Close a request as soon as its answer is accepted, and note a signal's key, so that no second one can be.

    The owner may close the request before it journals that answer. The row is the same in either order.
    """
    if isinstance(message, e.RequestAnswered):
        db.execute(
            "UPDATE requests SET state = CASE state WHEN 'open' THEN 'answered' ELSE state END,"
            " subject = NULL, answer = ? WHERE run_id = ? AND id = ? AND answer IS NULL",
            (e.encode_entry(message).decode(), run_id, message.id),
        )
    elif isinstance(message, e.SignalSent) and message.key is not None:
        db.execute("INSERT INTO signal_keys VALUES (?, ?) ON CONFLICT DO NOTHING", (run_id, message.key))


def _index_state(db: Executor, run_id: str, moved: e.Transitioned, seq: int) -> None:
    failure = moved.failure
    reason, error = (failure.reason, without_nul(failure.describe())) if failure else (None, None)
    db.execute(
        "UPDATE runs SET state = ?, reason = ?, error = ?, final = ?, result_seq = ? WHERE id = ?",
        (moved.state, reason, error, int(is_final(moved)), seq if moved.state == "done" else None, run_id),
    )
    if failure or moved.trigger == "resume":
        search.index_error(db, run_id, error)

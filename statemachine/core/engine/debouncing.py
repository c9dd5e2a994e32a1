"""Debouncing: a start that comes before an earlier one with its key has begun gives that run its input."""

from jalon.journal.format.entries import InputReplaced, RunCreated
from jalon.journal.lease import Lease
from jalon.journal.queries import ready
from jalon.journal.store.store import Store


def join(store: Store, run_id: str, created: RunCreated) -> Lease | None:
    """Replace the input of the run that is waiting for the key to be quiet. None if this start joins no run.

    A start that is sent again, with its id, must not bring back its old input. It gives the run that it joined before.
    """
    assert created.debounce
    store.db.lock_name(f"debounce {created.debounce}")
    joined = ready.joined_by(store, created.debounce, run_id)
    if joined and joined.id != run_id:
        return joined.lease(joined.epoch)
    for waiting in ready.debounced(store, created.debounce, created.at):
        # It is read again, now under its lock.
        row = store.run(waiting.id)
        if row is None or row.epoch or row.state != "pending":
            continue
        if not _is_same_code(first := store.creation(row.id), created):
            continue
        if row.id == run_id:
            # The waiting run's own id may come with each new input.
            is_resent = not joined and first.digest == created.digest
        else:
            is_resent = bool(store.run(run_id) or store.pruned_run(run_id))
        if is_resent:
            return None
        given = (created.input, created.digest, created.starts_at, created.notes, created.notes_digest)
        return store.record(row, [InputReplaced(run_id, *given, created.is_unchecked, at=created.at)])
    return None


def _is_same_code(one: RunCreated, other: RunCreated) -> bool:
    files, versions = {one.target.file, other.target.file} - {""}, {one.target.version, other.target.version} - {None}
    return one.workflow == other.workflow and len(files) <= 1 and len(versions) <= 1

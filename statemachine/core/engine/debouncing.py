"""Debouncing: a start that comes before an earlier one with its key has begun gives that run its input."""

from jalon.journal.format.entries import InputReplaced, RunCreated
from jalon.journal.lease import Lease
from jalon.journal.queries import ready
from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store


def join(store: Store, run_id: str, created: RunCreated, by: str) -> Lease | None:
    """Replace the input of the run that is waiting for the key to be quiet. None if there is no such run."""
    assert created.debounce
    store.db.lock_name(f"debounce {created.debounce}")
    for waiting in ready.debounced(store, created.debounce, created.at):
        # It is read again, now under its lock.
        row = store.run(waiting.id)
        if row is None or row.epoch or row.state != "pending" or not _is_same_code(store.creation(row.id), created):
            continue
        # An id that has had a run of its own is a start that was sent twice, and its input is not the latest.
        if row.id != run_id and (store.run(run_id) or store.pruned_run(run_id)):
            return None
        given = (created.input, created.digest, created.starts_at, created.notes, created.notes_digest)
        return store.record(row, [InputReplaced(*given, created.is_unchecked, by, at=created.at)])
    return None


def _is_same_code(one: RunCreated, other: RunCreated) -> bool:
    files, versions = {one.target.file, other.target.file} - {""}, {one.target.version, other.target.version} - {None}
    return one.workflow == other.workflow and len(files) <= 1 and len(versions) <= 1


def joined_by(reader: Reader, key: str, step_key: str) -> str | None:
    """Return the run whose input an earlier attempt of a step has already replaced, if there is one."""
    for row in reversed(ready.debounced(reader, key, 0)):
        if any(isinstance(entry, InputReplaced) and entry.by == step_key for entry in reader.entries(row.id)):
            return row.id
    return None

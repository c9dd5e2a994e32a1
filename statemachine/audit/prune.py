"""Removing whole finished runs, on record."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, Final

from jalon.common.accounts import system_user
from jalon.journal.backend import NO_LIMIT
from jalon.journal.format.pruned import PrunedRun, decode_pruned
from jalon.journal.location import log_file
from jalon.journal.maintenance.base import Maintenance
from jalon.journal.queries import chunks, listing
from jalon.journal.rows import RunRow
from jalon.statemachine.audit.verify import check_records, check_run
from jalon.statemachine.core.clock import Duration, to_microseconds
from jalon.statemachine.core.engine.lookup import require_run
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.core.state.history import fold
from jalon.statemachine.core.views.run import label_of

_BATCH_RUNS: Final = 100
# A run that was stopped, interrupted or has diverged was never given its chance to end.
_FAILED_REASONS: Final = frozenset({"failed", "timeout", "budget"})


@dataclasses.dataclass
class Pruning:
    """`kept` says, by id, why a run that was asked for is still there."""

    dry_run: bool
    removed: list[PrunedRun] = dataclasses.field(default_factory=list)
    kept: dict[str, str] = dataclasses.field(default_factory=dict)
    freed_bytes: int = 0

    def to_json(self) -> dict[str, Any]:
        return {
            "dryRun": self.dry_run,
            "removed": [run.to_json() for run in self.removed],
            "kept": [{"id": id, "why": why} for id, why in self.kept.items()],
            "freedBytes": self.freed_bytes,
        }


def parse_age(older_than: Duration) -> int:
    """Stricter than other durations: `30` read as seconds, or a negative age as none, would remove everything."""
    age_us = to_microseconds(older_than)
    if isinstance(older_than, str):
        if age_us and re.fullmatch(r"[\d.]+", older_than.strip()):
            raise InvalidInput(f"The age {older_than!r} has no unit. Write it like 30d or 12h.")
    elif to_microseconds(-older_than):
        raise InvalidInput(f"The age {older_than!r} is negative. Give how long ago, as in '30d'.")
    return age_us


def list_pruned(maintenance: Maintenance) -> list[PrunedRun]:
    return maintenance.read(lambda: [decode_pruned(stored.body) for stored in maintenance.stored_records()])


def prune(
    maintenance: Maintenance,
    *,
    age_us: int | None,
    ids: Sequence[str],
    tags: dict[str, str],
    now: int,
    failed: bool,
    dry_run: bool,
) -> Pruning:
    """Remove the runs that meet every condition given. Those asked for by id or tag are erased from the files too."""
    outcome, is_erasure = Pruning(dry_run), bool(ids or tags)
    for finding in maintenance.read(lambda: check_records(maintenance.stored_records(), allow_plain=True)):
        if finding.kind != "key":
            raise Refused(f"{finding.message} Nothing was pruned. Look into it with: jalon verify")
    rows = maintenance.read(lambda: _find(maintenance, ids, tags))
    old = [row for row in rows if age_us is None or row.updated_at <= now - age_us]
    old = old if is_erasure else [row for row in old if row.state in ("done", "error")]
    for start in range(0, len(old), _BATCH_RUNS):
        chosen = _choose(maintenance, old[start : start + _BATCH_RUNS], outcome, failed=failed)
        if dry_run:
            outcome.removed += [_record_of(row, now) for row in chosen]
        elif chosen:
            recorded = maintenance.write(functools.partial(_record, maintenance, chosen, now))
            outcome.removed += recorded.removed
            outcome.kept |= recorded.kept
    if not dry_run:
        # With those that an earlier prune recorded and didn't live to delete.
        run_ids = maintenance.read(maintenance.half_pruned_ids)
        for run_id in run_ids:
            log_file(maintenance.location.path, run_id).unlink(missing_ok=True)
        maintenance.delete_entries(run_ids)
        while maintenance.write(lambda: chunks.drop_expired(maintenance.store, now)):
            pass
        outcome.freed_bytes = maintenance.shrink()
        # Even if nothing was removed, since an earlier prune may not have lived to do this.
        if is_erasure:
            maintenance.write(maintenance.forget_idle_keys)
            maintenance.erase_deleted()
    return outcome


def _find(maintenance: Maintenance, ids: Sequence[str], tags: dict[str, str]) -> list[RunRow]:
    """Oldest first. An id that was pruned already is passed over, and any other unknown one is an error."""
    store = maintenance.store
    named = [require_run(store, run_id) for run_id in dict.fromkeys(ids) if not maintenance.is_pruned(run_id)]
    if not tags:
        return named if ids else store.runs(include_ended=True)[::-1]
    tagged = listing.runs(store, listing.Filter(tags=tags), cursor=None, newer=True, limit=NO_LIMIT)
    return [row for row in tagged if not ids or row.id in ids]


def _choose(maintenance: Maintenance, rows: list[RunRow], outcome: Pruning, *, failed: bool) -> list[RunRow]:
    for row in rows:
        if why := maintenance.read(functools.partial(_why_keep, maintenance, row, failed=failed)):
            outcome.kept[row.id] = why
    return [row for row in rows if row.id not in outcome.kept]


def _why_keep(maintenance: Maintenance, row: RunRow, *, failed: bool) -> str | None:
    if row.state not in ("done", "error"):
        return f"It has not ended: it is {row.state}. Let it end, or cancel it."
    if row.is_owned:
        return "A process still has it."
    if row.open_requests:
        return "It has an open request."
    if not row.final and not (failed and row.reason in _FAILED_REASONS):
        how = "Prune with --failed" if row.reason in _FAILED_REASONS else "Cancel it"
        return f"It can be resumed ({label_of(row.state, row.reason)}). {how} to give it up."
    # The index alone must not condemn a run, and removing a broken one would remove the evidence.
    links, finding = check_run(maintenance, row.id, allow_plain=True)
    if finding:
        return finding.message
    if links and not row.final and fold([link.entry for link in links]).unsettled:
        return "One of its effects has no known outcome. Resume it or cancel it."
    return None


def _record(maintenance: Maintenance, rows: list[RunRow], now: int) -> Pruning:
    outcome = Pruning(dry_run=False)
    for row in rows:
        present = maintenance.store.run(row.id)
        if present == row:
            maintenance.record_pruned(record := _record_of(row, now))
            outcome.removed.append(record)
        elif present:
            outcome.kept[row.id] = "It was taken up again meanwhile."
    return outcome


def _record_of(row: RunRow, now: int) -> PrunedRun:
    outcome, head = row.reason or row.state, row.head.hex()
    return PrunedRun(
        row.id, row.workflow, outcome, head, row.seq, row.updated_at, now, system_user(), row.key_id, row.cost
    )

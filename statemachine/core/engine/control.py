"""Stops, cancels and hands over runs, whichever process owns them, and lists those that need an owner."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, Final

from jalon.common.accounts import system_user
from jalon.journal.format import entries as e
from jalon.journal.queries import ready, served
from jalon.journal.rows import RunRow
from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store
from jalon.statemachine.core.engine.claims import refuse_if_owned
from jalon.statemachine.core.engine.host import POLL_SECONDS, Host
from jalon.statemachine.core.engine.lookup import fold_snapshot, require_run, require_unended
from jalon.statemachine.core.engine.owner import ClaimOptions
from jalon.statemachine.core.errors import InvalidInput, Refused, RunOwned
from jalon.statemachine.core.runtime.scope import GRACE_SECONDS
from jalon.statemachine.core.state import decisions
from jalon.statemachine.core.text import storable_text
from jalon.statemachine.core.views.run import Run

_PATIENCE_SECONDS: Final = GRACE_SECONDS + 2


async def stop(host: Host, run_id: str, *, by: str = "") -> Run[Any]:
    def job(store: Store) -> bool:
        row, now = require_run(store, run_id), host.clock.now()
        message = e.StopRequested(by or system_user(), at=now)
        if row.is_owned:
            store.post(row, [message])
        elif not row.has_ended:
            history = fold_snapshot(store.recent(row))
            entries = history.apply_new([*decisions.record_crash(history), message], now)
            entries += history.apply_new(decisions.halt(history.root, decisions.stopped(message)), now)
            store.record(row, entries)
        return row.is_owned

    if await host.transact(job):
        await _await_owner(host, run_id)
    return await host.inspect(run_id)


async def request_resume(host: Host, run_id: str, options: ClaimOptions) -> Run[Any]:
    """Lift a served run's stop or failure, and leave it ready for an engine that serves it."""

    def job(store: Store) -> None:
        row, now = require_run(store, run_id), host.now()
        refuse_if_owned(row)
        if row.final or not (row.state == "error" or options.limits or options.timeout_us is not None):
            return
        history = fold_snapshot(store.recent(row))
        code = served.find(store, row.served or "", row.version)
        has_changed = code is not None and history.has_other_source(code.source)
        lifted = decisions.retry_run(history, source_changed=has_changed)
        deadline = None if options.timeout_us is None else now + options.timeout_us
        requested = e.ResumeRequested(system_user(), options.limits, deadline)
        entries = history.apply_new([*decisions.record_crash(history), requested, *lifted], now)
        store.record(row, entries + history.apply_new(decisions.make_ready(history.root, now), now))

    await host.transact(job)
    return await host.inspect(run_id)


async def request_cancel(
    host: Host,
    run_id: str,
    *,
    clean_up: bool,
    runs_code: bool = True,
    note: str = "Its clean-up was skipped.",
    by: str | None = None,
) -> bool:
    """Record a cancellation. True if the caller must now run the run's code, to clean up.

    A caller that doesn't, or that doesn't serve this run's workflow, leaves the run ready for another process.
    """

    def job(store: Store) -> RunRow | None:
        if require_run(store, run_id).reason == "cancelled":
            return None
        row, now = require_unended(store, run_id), host.clock.now()
        message = e.CancelRequested(storable_text(by or system_user(), 200), at=now)
        if row.is_owned:
            store.post(row, [message])
            return row
        history = fold_snapshot(store.recent(row))
        entries = history.apply_new([*decisions.record_crash(history), message], now)
        is_unfinished = not history.root.has_outcome and history.root.state != "pending"
        if not (clean_up and is_unfinished):
            entries += history.apply_new(decisions.cancel_run(history, note if is_unfinished else ""), now)
        if is_left := not (history.is_final or (runs_code and host.can_run(row))):
            entries += history.apply_new(decisions.make_ready(history.root, now), now)
        store.record(row, entries)
        return None if history.is_final or is_left else row

    row = await host.transact(job)
    if row and row.is_owned:
        await _await_owner(host, run_id)
    return row is not None and not row.is_owned


async def cancel(host: Host, run_id: str, *, clean_up: bool, runs_code: bool = True, by: str | None = None) -> Run[Any]:
    if not await request_cancel(host, run_id, clean_up=clean_up, runs_code=runs_code, by=by):
        return await host.inspect(run_id)
    try:
        run = await host.resume(run_id, ClaimOptions("resume"))
    except RunOwned:
        return await host.inspect(run_id)
    except InvalidInput as error:
        problem = str(error)
    else:
        if run.reason != "diverged":
            return run
        problem = f"{run.error}."
    raise Refused(
        f"The cancellation is recorded, but the run's clean-up can't run. {problem} "
        f"Or end it with no clean-up: jalon cancel {run_id} --no-clean-up"
    )


async def _await_owner(host: Host, run_id: str) -> None:
    """Give the owner a moment to act, so that once a stop has returned no effect starts."""
    await host.read_inbox()
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < give_up_at:
        row = await host.read(lambda reader: require_run(reader, run_id))
        if not row.is_owned or (row.reason == "stopped" and not await host.read(lambda reader: reader.inbox(run_id))):
            return
        await asyncio.sleep(POLL_SECONDS / 5)


async def recoverable(host: Host, among: Sequence[str] | None) -> list[str]:
    """The runs that are interrupted, then those that are ready."""
    await host.permits.catch_up()
    now = host.clock.now()

    def query(reader: Reader) -> list[str]:
        ids = [row.id for row in ready.ready(reader, now, with_served=bool(host.served)) if host.can_run(row)]
        wanted = set(ids) if among is None else {*among, *ready.passes_over(reader, among)}
        return [run_id for run_id in ids if run_id in wanted]

    return await host.read(query)

"""Taking ownership of a run: the transactions that do it, and the handle that a caller holds meanwhile."""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from jalon.common.futures import shield
from jalon.journal.backend import damaged
from jalon.journal.format.entries import RunCreated
from jalon.journal.lease import Lease
from jalon.journal.locks import describe_owner
from jalon.journal.queries import served
from jalon.journal.rows import RunRow, Snapshot
from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store
from jalon.journal.values.canonical import to_json
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.engine import debouncing
from jalon.statemachine.core.engine.loading import AnyWorkflow
from jalon.statemachine.core.engine.lookup import require_run
from jalon.statemachine.core.engine.owner import ClaimOptions, RunOwner
from jalon.statemachine.core.errors import InvalidInput, RunOwned
from jalon.statemachine.core.views.run import Run

# Called in the claim's transaction. It raises to refuse the claim, or returns the options to use.
Admit = Callable[[Store], ClaimOptions]


class Submission:
    """A run that was handed to a host. It can be stopped or drained even before it has been claimed.

    `outcome` gets the run when it ends or parks, or None if there was nothing to run. Don't cancel it.
    """

    task: "asyncio.Task[None]"
    owner: RunOwner | None = None
    _has_claim_ended = False
    _claim_ended: asyncio.Event | None = None

    def __init__(self, run_id: str, loop: asyncio.AbstractEventLoop) -> None:
        self.run_id = run_id
        self.outcome: asyncio.Future[Run[Any] | None] = loop.create_future()
        self._postponed: tuple[Callable[[RunOwner], None], ...] = ()

    def end_claim(self) -> None:
        self._has_claim_ended = True
        if self._claim_ended:
            self._claim_ended.set()

    async def wait_for_claim(self) -> None:
        """Return once the claim has succeeded or failed."""
        if not self._has_claim_ended:
            self._claim_ended = self._claim_ended or asyncio.Event()
            await self._claim_ended.wait()

    async def wait_until_claimed(self) -> None:
        """Raises if the claim failed."""
        await self.wait_for_claim()
        if self.owner is None:
            await shield(self.outcome)

    def stop(self, by: str) -> None:
        self._tell(lambda owner: owner.stop(by))

    def drain(self) -> None:
        self._tell(RunOwner.drain)

    def park_when_idle(self) -> None:
        self._tell(RunOwner.park_when_idle)

    def park_at_any_wait(self) -> None:
        self._tell(RunOwner.park_at_any_wait)

    def _tell(self, action: Callable[[RunOwner], None]) -> None:
        if self.owner is None:
            self._postponed += (action,)
        elif not self.outcome.done():
            action(self.owner)

    def attach(self, owner: RunOwner) -> None:
        self.owner = owner
        for action in self._postponed:
            action(owner)


def create_run(store: Store, run_id: str, created: RunCreated, own: bool) -> Lease | None:
    """None if the id is known. It must then have the same workflow and input. A debounced start may join a run."""
    if created.target.version is None and (latest := served.find(store, created.workflow)):
        created.target = replace(created.target, version=latest.version)
    if lease := (created.debounce and debouncing.join(store, run_id, created)) or store.create(
        run_id, created, own=own
    ):
        return lease
    known = store.creation(run_id)
    if known.workflow != created.workflow or not _has_same_input(known, created):
        other = "other input" if known.workflow == created.workflow else f"the workflow {known.workflow}"
        raise InvalidInput(f"Run {run_id} already exists, with {other}. Give this one another id.")
    return None


def _has_same_input(known: RunCreated, created: RunCreated) -> bool:
    if known.is_unchecked == created.is_unchecked:
        return known.digest == created.digest and known.notes_digest in (None, created.notes_digest)
    # A start by name can't leave defaults out of its digest, since it doesn't know them.
    return known.digest == created.digest or to_json(JSON.load(known.input)) == to_json(JSON.load(created.input))


def read_to_claim(reader: Reader, run_id: str) -> Snapshot | None:
    """None if the run is over. It is read before the claim, so that a long history holds up no other run's commits."""
    row = require_run(reader, run_id)
    if row.final:
        return None
    refuse_if_owned(row)
    return reader.recent(row)


def claim_run(
    store: Store, run_id: str, seen: Snapshot | None, now: int, options: ClaimOptions, admit: Admit | None
) -> tuple[Lease, Snapshot, ClaimOptions]:
    row = require_run(store, run_id)
    refuse_if_owned(row)
    if options.epoch not in (None, row.epoch):
        raise RunOwned(f"Another process has had run {run_id} since it was found to be ready.")
    options = admit(store) if admit else options
    row = store.evict(row, now)
    # One that could not be checked is read again, since importing the workflow may have set the missing key.
    if seen and seen.is_checked and row.head == seen.row.head:
        snapshot = replace(seen, inbox=store.inbox(row.id))
    else:
        try:
            snapshot = store.recent(row)
        except msgspec.DecodeError as error:
            # Any error but a refusal would fail the commit that other runs share.
            raise damaged(store.location, f"an entry of run {run_id} can't be read ({error})") from None
    lease = store.claim(row)
    lease.bytes_since_summary = snapshot.bytes_since_summary
    for item in snapshot.inbox:
        item.epoch = lease.epoch
    return lease, snapshot, options


def refuse_if_owned(row: RunRow) -> None:
    if row.is_owned and row.owner:
        raise RunOwned(
            f"Run {row.id} already has an owner: {describe_owner(row.owner)} is running it. "
            f"Follow it with: jalon workflow {row.id} --watch"
        )


def require_version(row: RunRow, workflow: AnyWorkflow) -> None:
    if row.version and workflow.version != row.version:
        raise InvalidInput(
            f"Run {row.id} began on version {row.version} of {row.workflow}, and the code has "
            f"{f'version {workflow.version}' if workflow.version else 'no version'}. Keep that version's "
            "function beside the new one, with the same name=, until its runs have ended."
        )

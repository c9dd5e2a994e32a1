"""The runs that one engine owns, and what they share: a journal, a clock, threads and an inbox."""

import asyncio
import functools
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final, TypeVar

from msgspec.structs import replace

from jalon.common.accounts import system_user
from jalon.common.times import SECOND
from jalon.journal.errors import JournalError
from jalon.journal.format.entries import RunCreated
from jalon.journal.journal import Journal
from jalon.journal.lease import Lease
from jalon.journal.locks import describe_owner
from jalon.journal.rows import InboxMessage, RunRow, Snapshot
from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.clock import Clock
from jalon.statemachine.core.engine import loading
from jalon.statemachine.core.engine.event_loop import end_lost_tasks
from jalon.statemachine.core.engine.loading import AnyWorkflow
from jalon.statemachine.core.engine.lookup import fold_snapshot, require_run
from jalon.statemachine.core.engine.owner import ClaimOptions, RunOwner
from jalon.statemachine.core.engine.watchdog import Watchdog
from jalon.statemachine.core.errors import InvalidInput, RunOwned
from jalon.statemachine.core.runtime.cache import ResourceCache
from jalon.statemachine.core.runtime.context import RUNNING, StepContext
from jalon.statemachine.core.runtime.threads import StepThreads, watch_executors
from jalon.statemachine.core.state.history import History, fold
from jalon.statemachine.core.state.records import RequestRecord
from jalon.statemachine.core.views.run import Run

if TYPE_CHECKING:
    from jalon.statemachine.core.operations.step import Step
    from jalon.statemachine.core.runtime.execution import Execution
    from jalon.statemachine.core.runtime.scope import Scope

T = TypeVar("T")

POLL_SECONDS: Final = 0.05
_ROLL_CALL_SECONDS: Final = 1.0


class Host:
    # A run stays for a timer this near, and parks for a later one.
    near_us = 60 * SECOND

    def __init__(self, journal: Journal, clock: Clock, resources: Any) -> None:
        watch_executors()
        self.journal = journal
        self.clock = clock
        self.resources = resources
        self.cache = ResourceCache()
        self.threads = StepThreads()
        self.watchdog = Watchdog(self)
        self.owners: dict[str, RunOwner] = {}
        # Runs that this engine has stopped running, and that the journal still says are its own.
        self.dropped: dict[str, Lease] = {}
        self.is_draining = False
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        # Workflows defined inside a function, which their name alone doesn't tell apart.
        self._closures: dict[str, AnyWorkflow] = {}
        self._polling: asyncio.Task[None] | None = None
        self._lone: RunOwner | None = None

    def code_to_run(self, step: "Step[Any, Any]", fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` is a step's body or its reconcile. A test's host wraps it, to watch it and crash in it."""
        return fn

    def announce(self, run: "Execution", request: RequestRecord, *, may_repeat: bool) -> None:
        """A request is open, and nobody is known to have been told. It must neither block nor raise."""

    def new_uuid(self, scope: "Scope") -> uuid.UUID:
        return uuid.uuid4()

    def now(self) -> int:
        return self.clock.now()

    async def read(self, query: Callable[[Reader], T]) -> T:
        """Run `query` on one snapshot of the journal, off the event loop."""
        return await self.journal.read(query)

    async def transact(self, job: Callable[[Store], T], *, is_brief: bool = False) -> T:
        """Run `job` in the next commit. `Writer.transact` says what a job may do."""
        return await self.journal.writer.transact(job, is_brief=is_brief)

    async def send(self, post: Callable[[Store], T], *, is_brief: bool = False) -> T:
        """Commit the messages that `post` writes, and deliver at once those that are for this host's own runs."""
        posted = await self.transact(post, is_brief=is_brief)
        await self.read_inbox()
        return posted

    async def resume(self, run_id: str, options: ClaimOptions) -> Run[Any]:
        """Claim a recorded run, and wait until it ends or parks. Being cancelled stops the run."""
        return await self.run_until_parked(run_id, lambda: self.claim(run_id, options))

    async def inspect(self, run_id: str) -> Run[Any]:
        snapshot = await self.journal.read(lambda reader: reader.recent(require_run(reader, run_id)))
        history, row = fold_snapshot(snapshot), snapshot.row
        codec = JSON
        if row.state == "done" and (known := self._closures.get(run_id) or loading.loaded(history.created.target)):
            with suppress(InvalidInput):
                codec = known.signature.result
        return Run(run_id, history, row.head, is_owned=row.is_owned, now=self.clock.now(), codec=codec)

    async def create(
        self, run_id: str, created: RunCreated, workflow: AnyWorkflow, options: ClaimOptions | None
    ) -> RunOwner | None:
        """Record a run and, given `terms`, start it. A known id must have the same input, and is left alone."""

        def job(store: "Store") -> Lease | None:
            lease = store.create(run_id, created, own=options is not None)
            known = created if lease else store.creation(run_id)
            has_other_notes = known.notes_digest not in (None, created.notes_digest)
            if (known.workflow, known.digest) != (created.workflow, created.digest) or has_other_notes:
                other = "other input" if known.workflow == created.workflow else f"the workflow {known.workflow}"
                raise InvalidInput(f"Run {run_id} already exists, with {other}. Give this one another id.")
            return lease

        async with self._turn(run_id):
            lease = await self.journal.writer.transact(job, is_brief=True)
            if "<locals>" in workflow.fn.__qualname__ and created.batch is None:
                self._closures[run_id] = workflow
            return (
                self._begin(lease, History(created, compact=True), [], workflow, options) if lease and options else None
            )

    async def claim(
        self,
        run_id: str,
        options: ClaimOptions,
        workflow: AnyWorkflow | None = None,
        *,
        admit: Callable[["Store"], ClaimOptions] | None = None,
    ) -> RunOwner | None:
        """Become the owner of a recorded run; None if it is over. Gives the tenure under way, if it is ours.

        `admit` is called in the claim's transaction, and refuses it or gives the terms in place of `terms`.
        """

        def job(seen: Snapshot, store: "Store") -> tuple[Lease, Snapshot, ClaimOptions]:
            row = require_run(store, run_id)
            _refuse_if_owned(row)
            final_terms = admit(store) if admit else options
            return *_claim(store, store.evict(row, self.clock.now()), seen), final_terms

        async with self._turn(run_id):
            if owner := self.owners.get(run_id):
                if not owner.outcome.done():
                    return owner
                await asyncio.wait([self._tasks[run_id]])
            if run_id in self.dropped:
                await self.abandon_dropped()
            # Before the claim, so that a long history holds up no other run's commits.
            if (seen := await self.journal.read(lambda reader: _read_to_claim(reader, run_id))) is None:
                return None
            created = seen.entries[0]
            assert isinstance(created, RunCreated)
            workflow = workflow or self.workflow_of(run_id, created)
            lease, snapshot, agreed = await self.journal.writer.transact(functools.partial(job, seen), is_brief=True)
            return self._begin(lease, fold(snapshot.entries, compact=True), snapshot.inbox, workflow, agreed)

    def workflow_of(self, run_id: str, created: RunCreated) -> AnyWorkflow:
        return self._closures.get(run_id) or loading.load(created.target)

    def share_workflow(self, run_id: str, fork_id: str) -> None:
        if closure := self._closures.get(run_id):
            self._closures[fork_id] = closure

    def _turn(self, run_id: str) -> asyncio.Lock:
        return self._turns.setdefault(run_id, asyncio.Lock())

    def _begin(
        self, lease: Lease, history: History, inbox: list[InboxMessage], workflow: AnyWorkflow, options: ClaimOptions
    ) -> RunOwner:
        run_id = lease.run_id
        if self._lone:
            self._lone.note_company()
        is_alone = options.alone and self._has_no_company(history)
        owner = self.owners[run_id] = RunOwner(self, lease, history, workflow, replace(options, alone=is_alone))
        self._lone = owner if is_alone else None
        owner.deliver(inbox)
        if self.is_draining:
            owner.drain()
        task = self._tasks[run_id] = asyncio.create_task(self._serve(run_id, owner))
        # It may be cancelled before its first line.
        task.add_done_callback(lambda _: self._end(run_id, owner))
        self._polling = self._polling or asyncio.create_task(self._poll())
        return owner

    def _has_no_company(self, history: History) -> bool:
        """A row's own pass runs no user's code, and so doesn't count. Runs that are being claimed do."""
        if not all(owner.is_pass_of(history) for owner in self.owners.values()):
            return False
        return sum(turn.locked() for turn in self._turns.values()) <= 1

    async def _serve(self, run_id: str, owner: RunOwner) -> None:
        try:
            await owner.serve()
        finally:
            self._end(run_id, owner)

    def _end(self, run_id: str, owner: RunOwner) -> None:
        if self.owners.get(run_id) is owner:
            del self.owners[run_id], self._tasks[run_id]
            owner.outcome.cancel()
            self._lone = None if self._lone is owner else self._lone

    async def abandon_dropped(self) -> None:
        """Leave them for their next owner. If the journal can't be written yet, this is tried again later."""
        busy = set(self.threads.effectful.values()) if self.dropped else ()
        if leases := [lease for run_id, lease in self.dropped.items() if run_id not in busy]:
            with suppress(JournalError):
                await self.journal.writer.transact(lambda store: list(map(store.abandon, leases)))
                self.dropped = {run_id: lease for run_id, lease in self.dropped.items() if lease not in leases}

    async def run_until_parked(self, run_id: str, begin: Callable[[], Any]) -> Run[Any]:
        """Take a run up with `begin`, and wait until it ends or parks. Being cancelled stops the run."""
        # Shielded, or a cancellation between the claim and the tenure would leave a run owned by nobody.
        beginning: asyncio.Task[RunOwner | None] = asyncio.ensure_future(begin())
        try:
            owner = await asyncio.shield(beginning)
            return await (asyncio.shield(owner.outcome) if owner else self.inspect(run_id))
        except asyncio.CancelledError:
            beginning.add_done_callback(_stop)
            await self._wait_unless_stalled(beginning)
            while (owner := _tenure_of(beginning)) and not (owner.outcome.done() or self.journal.is_stalled):
                try:
                    await self._wait_unless_stalled(owner.outcome)
                except asyncio.CancelledError:
                    # Each further cancellation is a further stop.
                    _stop(beginning)
            raise

    async def _wait_unless_stalled(self, future: asyncio.Future[Any]) -> None:
        """A stop that can't be recorded yet stays queued, and whoever asked for it need not wait."""
        while (await asyncio.wait([future], timeout=POLL_SECONDS * 4))[1] and not self.journal.is_stalled:
            await end_lost_tasks()

    async def _poll(self) -> None:
        called_at = time.monotonic()
        self.watchdog.start()
        try:
            while self.owners or self.dropped:
                await self.journal.await_notification(
                    "letters", POLL_SECONDS if self.owners else _ROLL_CALL_SECONDS / 2
                )
                # A journal that can't be read will soon fail a write too, and that ends its runs.
                with suppress(JournalError):
                    await self.read_inbox()
                    if self.journal.is_distributed and time.monotonic() > called_at + _ROLL_CALL_SECONDS:
                        called_at = time.monotonic()
                        await self._call_the_roll()
                await self.abandon_dropped()
        finally:
            self._polling = None

    async def _call_the_roll(self) -> None:
        """Give up the runs that were taken while this process was silent."""
        owners, name = dict(self.owners), self.journal.owner
        epochs = await self.journal.read(lambda reader: reader.epochs_of(name))
        for run_id, owner in owners.items():
            owner.check_epoch(epochs.get(run_id))

    async def read_inbox(self) -> None:
        if self.owners and (name := self.journal.owner):
            self.deliver(await self.journal.read(lambda reader: reader.inbox_of_owner(name)))

    def deliver(self, inbox: list[InboxMessage]) -> None:
        for item in inbox:
            if owner := self.owners.get(item.run_id):
                owner.deliver([item])

    def drain(self) -> None:
        self.is_draining = True
        self.journal.wake_listeners()
        if not self.journal.owner:
            # It holds no outcome that an outage could lose.
            self.journal.fail_fast()
        for owner in self.owners.values():
            owner.drain()

    async def close(self, *, is_interrupted: bool = False) -> None:
        """Wait for the runs still owned to end or park."""
        try:
            if is_interrupted:
                self.journal.fail_fast()
                await end_lost_tasks()
            while self._tasks:
                for owner in self.owners.values():
                    owner.park_when_idle()
                await asyncio.wait(list(self._tasks.values()))
        finally:
            for task in (*self._tasks.values(), self._polling):
                if task:
                    task.cancel()
            await self.cache.aclose()
            await self.journal.close(list(self.threads.effectful))

    def release(self) -> None:
        """Give up the journal and the threads, with no help from the event loop. It can be called again."""
        self.journal.start_closing(list(self.threads.effectful))
        self.threads.shutdown(wait=False)
        self.watchdog.close()


def _tenure_of(beginning: "asyncio.Task[RunOwner | None]") -> RunOwner | None:
    return beginning.result() if beginning.done() and not (beginning.cancelled() or beginning.exception()) else None


def _stop(beginning: "asyncio.Task[RunOwner | None]") -> None:
    if (owner := _tenure_of(beginning)) and not owner.outcome.done():
        owner.stop(system_user())


def _refuse_if_owned(row: RunRow) -> None:
    if row.is_owned and row.owner:
        raise RunOwned(
            f"Run {row.id} already has an owner: {describe_owner(row.owner)} is running it. "
            f"Follow it with: jalon workflow {row.id} --watch"
        )


def _read_to_claim(reader: "Reader", run_id: str) -> Snapshot | None:
    row = require_run(reader, run_id)
    if row.final:
        return None
    _refuse_if_owned(row)
    return reader.recent(row)


def _claim(store: "Store", row: RunRow, seen: Snapshot) -> tuple[Lease, Snapshot]:
    # Importing the workflow may have set the key that was missing.
    still_holds = seen.is_checked and row.head == seen.row.head
    snapshot = replace(seen, inbox=store.inbox(row.id)) if still_holds else store.recent(row)
    lease = store.claim(row)
    lease.bytes_since_summary = snapshot.bytes_since_summary
    for item in snapshot.inbox:
        item.epoch = lease.epoch
    return lease, snapshot


def current_host() -> Host:
    """The host of the workflow or step that is running."""
    running = RUNNING.get()
    assert running is not None, "only a run's code has a host"
    return (running.scope if isinstance(running, StepContext) else running).execution.host

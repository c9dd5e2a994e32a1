"""The runs that one engine owns, each in one task, and what they share: a journal, a clock, threads and an inbox."""

import asyncio
import functools
import time
import uuid
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any, Final, Protocol, TypeVar

from msgspec.structs import replace

from jalon.common.accounts import system_user
from jalon.common.futures import shield
from jalon.common.times import SECOND
from jalon.journal.errors import JournalError
from jalon.journal.format.entries import RunCreated, Target
from jalon.journal.journal import Journal
from jalon.journal.lease import Lease
from jalon.journal.rows import InboxMessage, RunRow, Snapshot
from jalon.journal.store.store import Store
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.clock import Clock
from jalon.statemachine.core.engine import loading
from jalon.statemachine.core.engine.claims import (
    Admit,
    Submission,
    claim_run,
    create_run,
    read_to_claim,
    require_version,
)
from jalon.statemachine.core.engine.event_loop import end_lost_tasks
from jalon.statemachine.core.engine.loading import AnyWorkflow
from jalon.statemachine.core.engine.lookup import fold_snapshot, require_run
from jalon.statemachine.core.engine.owner import ClaimOptions, RunOwner
from jalon.statemachine.core.engine.served import Served, is_servable
from jalon.statemachine.core.engine.watchdog import Watchdog
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.runtime.chunks import ChunkWriter
from jalon.statemachine.core.runtime.context import current_scope
from jalon.statemachine.core.runtime.execution import Execution, ResourceCache
from jalon.statemachine.core.runtime.failure_log import FailureLog, choose_logger
from jalon.statemachine.core.runtime.invocation import watch_executors
from jalon.statemachine.core.runtime.permits import Permits
from jalon.statemachine.core.runtime.threads import StepThreads
from jalon.statemachine.core.state.history import History, fold
from jalon.statemachine.core.state.records import RequestRecord
from jalon.statemachine.core.views.run import Run

T = TypeVar("T")

POLL_SECONDS: Final = 0.05
_EPOCH_CHECK_SECONDS: Final = 1.0
_BACKGROUND_SECONDS: Final = 5.0


class OnRequest(Protocol):
    def __call__(self, execution: Execution, request: RequestRecord, *, may_repeat: bool) -> None: ...


class Host:
    # A run stays in memory for a timer that is this near, and parks for a later one.
    near_us = 60 * SECOND

    def __init__(self, journal: Journal, clock: Clock, resources: Any, on_request: OnRequest | None = None) -> None:
        watch_executors()
        self.journal = journal
        # Both work off the event loop: `read` on one snapshot of the journal, `maintain` on a connection of its own.
        self.read, self.maintain = journal.read, journal.maintain
        self.clock = clock
        self.resources = resources
        self.cache = ResourceCache()
        self.threads = StepThreads()
        self.chunks = ChunkWriter(journal.writer, clock)
        self.permits = Permits(journal, clock, lambda: self.near_us)
        if type(clock) is not Clock:
            journal.use_clock(clock.now)
        self.served = Served()
        # A process that waits for work calls these at each look. Each must return at once, and pace itself.
        self.housekeeping: list[Callable[[], None]] = [self.chunks.expire]
        self._background: set[asyncio.Task[None]] = set()
        self.owners: dict[str, RunOwner] = {}
        self.watchdog = Watchdog(journal, clock, self.owners, self.deliver)
        # Runs that this host has stopped running, though the journal still names it as their owner.
        self.dropped: dict[str, Lease] = {}
        self.is_draining = False
        self._on_request = on_request
        self._loop = asyncio.get_running_loop()
        self._claiming: dict[str, Submission] = {}
        self.running: dict[str, Submission] = {}
        # Workflows defined inside a function, which their name alone doesn't tell apart.
        self._closures: dict[str, AnyWorkflow] = {}
        self._poller: asyncio.Task[None] | None = None
        self._lone: RunOwner | None = None

    def announce(self, execution: Execution, request: RequestRecord, *, may_repeat: bool) -> None:
        if self._on_request:
            self._on_request(execution, request, may_repeat=may_repeat)

    def failure_log(self, run_id: str, workflow: str) -> FailureLog:
        return FailureLog(run_id, workflow, choose_logger(is_service=bool(self.served)))

    def in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """Start work that no run waits for. `await_background` and `close` wait a few seconds for it."""
        self._background.add(task := self._loop.create_task(work, context=Context()))
        task.add_done_callback(self._background.discard)

    async def await_background(self) -> None:
        give_up_at = time.monotonic() + _BACKGROUND_SECONDS
        while self._background and (left := give_up_at - time.monotonic()) > 0:
            await asyncio.wait(self._background, timeout=left)

    def new_uuid(self, place: str) -> uuid.UUID:
        return uuid.uuid4()

    def code_to_run(self, step: Any, fn: Callable[..., Any]) -> Callable[..., Any]:
        return fn

    def blocker_since(self, at: int, other_than: object) -> str | None:
        seen_at, blocker, description = self.watchdog.last_block or (0, other_than, "")
        return description if blocker is not other_than and seen_at > at else None

    def now(self) -> int:
        return self.clock.now()

    def transact(self, job: Callable[[Store], T], *, is_brief: bool = False) -> "asyncio.Future[T]":
        """Run `job` in the next commit. `Writer.transact` says what a job may do."""
        return self.journal.writer.transact(job, is_brief=is_brief)

    async def send(self, post: Callable[[Store], T], *, is_brief: bool = False) -> T:
        """Commit the messages that `post` writes, and deliver at once those that are for this host's own runs."""
        posted = await self.transact(post, is_brief=is_brief)
        await self.read_inbox()
        return posted

    async def inspect(self, run_id: str) -> Run[Any]:
        return self.as_run(await self.read(lambda reader: reader.recent(require_run(reader, run_id))))

    def as_run(self, snapshot: Snapshot) -> Run[Any]:
        history, row = fold_snapshot(snapshot), snapshot.row
        codec = JSON
        if row.state == "done" and (known := self._known_workflow(row, history.created)):
            with suppress(InvalidInput):
                codec = known.signature.result
        return Run(row.id, history, row.head, is_owned=row.is_owned, now=self.now(), codec=codec)

    def _known_workflow(self, row: RunRow, created: RunCreated) -> AnyWorkflow | None:
        """The run's workflow, if that needs no import. It is only used to read the run's result."""
        if known := self._held_workflow(row, created):
            return known
        if row.served and not created.target.needs:
            return loading.imported(row.served, row.version)
        known = loading.loaded(created.target)
        return known if known and (created.target.needs or row.version in ("", known.version)) else None

    def _held_workflow(self, row: RunRow, created: RunCreated) -> AnyWorkflow | None:
        served = self.served.find(row.workflow, row.version) if self.served and is_servable(created) else None
        return served or self._closures.get(row.id)

    def can_run(self, row: RunRow) -> bool:
        """False if the run is left to other engines, which serve its workflow."""
        return not row.served or self.served.find(row.served, row.version) is not None

    def workflow_of(self, row: RunRow, created: RunCreated) -> AnyWorkflow:
        if row.served and not self.can_run(row):
            raise loading.not_served(row.served, row.version)
        target = replace(created.target, needs=None) if row.served else created.target
        return self._held_workflow(row, created) or loading.load_version(target, row.workflow, row.version)

    def load(self, target: Target) -> AnyWorkflow:
        served = self.served.find(target.name, target.version) if target.served_name else None
        return served or loading.load_workflow(target)

    def share_workflow(self, run_id: str, fork_id: str) -> None:
        if closure := self._closures.get(run_id):
            self._closures[fork_id] = closure

    async def create(self, run_id: str, created: RunCreated, workflow: AnyWorkflow | None, own: bool) -> Lease | None:
        """Record a run, and remember its workflow if no name leads to that. None if the id is known."""
        lease = await self.transact(lambda store: create_run(store, run_id, created, own), is_brief=True)
        if workflow and "<locals>" in workflow.fn.__qualname__:
            self._closures[lease.run_id if lease else run_id] = workflow
        return lease

    async def resume(self, run_id: str, options: ClaimOptions) -> Run[Any]:
        """Claim a recorded run, and wait until it ends or parks. Being cancelled stops the run."""
        return await self.run_until_parked(self.submit(run_id, options))

    async def run_until_parked(self, submission: Submission) -> Run[Any]:
        """Being cancelled stops the run, and each further cancellation is a further stop."""
        outcome = submission.outcome
        try:
            return await shield(outcome) or await self.inspect(submission.run_id)
        except asyncio.CancelledError:
            submission.stop(system_user())
            outcome.add_done_callback(lambda _: outcome.cancelled() or outcome.exception())
            # A stop that can't be recorded yet stays queued, and the caller need not wait for it.
            while not (outcome.done() or self.journal.is_stalled):
                try:
                    if (await asyncio.wait([outcome], timeout=POLL_SECONDS * 4))[1]:
                        await end_lost_tasks()
                except asyncio.CancelledError:
                    if submission.owner is None:
                        raise
                    submission.stop(system_user())
            raise

    def submit(
        self,
        run_id: str,
        options: ClaimOptions,
        workflow: AnyWorkflow | None = None,
        *,
        created: RunCreated | None = None,
        only_if_new: bool = False,
        admit: Admit | None = None,
    ) -> Submission:
        """Start the task that claims a run and runs it, after recording it as `created` if the id is new.

        If this host is running it already, the submission follows that owner.
        """
        submission = Submission(run_id, self._loop)
        work = self._claim_and_run(submission, options, workflow, created, only_if_new, admit)
        submission.task = self._loop.create_task(work)
        # A task may be cancelled before its first line.
        submission.task.add_done_callback(functools.partial(self._end, submission))
        return submission

    async def _claim_and_run(
        self,
        submission: Submission,
        options: ClaimOptions,
        workflow: AnyWorkflow | None,
        created: RunCreated | None,
        only_if_new: bool,
        admit: Admit | None,
    ) -> None:
        run_id = submission.run_id
        while earlier := self._claiming.get(run_id):
            await earlier.wait_for_claim()
        self._claiming[run_id] = submission
        try:
            # A dispatcher keeps its runs' workflow itself, and may make very many.
            to_remember = None if options.dispatched_by else workflow
            if created and workflow and (lease := await self.create(run_id, created, to_remember, True)):
                self._own(
                    submission, lease, fold([created], compact=True), [], workflow, replace(options, purpose="run")
                )
            elif not only_if_new:
                await self._claim(submission, options, workflow, admit)
        finally:
            del self._claiming[run_id]
            submission.end_claim()
        if submission.owner is None:
            submission.outcome.set_result(None)
        elif self.running.get(run_id) is submission:
            try:
                await submission.owner.run()
            finally:
                self._forget(submission)
        else:
            submission.outcome.set_result(await shield(submission.owner.outcome))

    async def _claim(
        self, submission: Submission, options: ClaimOptions, workflow: AnyWorkflow | None, admit: Admit | None
    ) -> None:
        run_id = submission.run_id
        if (running := self.running.get(run_id)) and running.owner:
            if not running.outcome.done():
                submission.attach(running.owner)
                return
            await asyncio.wait([running.task])
        if run_id in self.dropped:
            await self.abandon_dropped()
        seen = None
        if not (workflow and options.is_short):
            if not (seen := await self.read(lambda reader: read_to_claim(reader, run_id))):
                return
            created = seen.entries[0]
            assert isinstance(created, RunCreated)
            workflow = workflow or self.workflow_of(seen.row, created)
            if not created.target.needs:
                require_version(seen.row, workflow)
        lease, snapshot, agreed = await self.transact(
            lambda store: claim_run(store, run_id, seen, self.now(), options, admit), is_brief=True
        )
        self._own(submission, lease, fold(snapshot.entries, compact=True), snapshot.inbox, workflow, agreed)

    def _own(
        self,
        submission: Submission,
        lease: Lease,
        history: History,
        inbox: list[InboxMessage],
        workflow: AnyWorkflow,
        options: ClaimOptions,
    ) -> None:
        if self._lone:
            self._lone.note_other_run()
        if options.alone and (len(self._claiming) > 1 or any(id != options.dispatched_by for id in self.owners)):
            options = replace(options, alone=False)
        owner = self.owners[lease.run_id] = RunOwner(self, lease, history, workflow, options, submission.outcome)
        self.running[lease.run_id] = submission
        self._lone = owner if options.alone else None
        owner.deliver(inbox)
        submission.attach(owner)
        if self.is_draining:
            owner.drain()
        self._start_polling()

    def _forget(self, submission: Submission) -> None:
        if self.running.get(submission.run_id) is submission:
            del self.running[submission.run_id], self.owners[submission.run_id]
            self._lone = None if self._lone is submission.owner else self._lone

    def _end(self, submission: Submission, task: "asyncio.Task[None]") -> None:
        self._forget(submission)
        submission.end_claim()
        if not submission.outcome.done():
            error = None if task.cancelled() else task.exception()
            submission.outcome.set_exception(error) if error else submission.outcome.cancel()

    async def abandon_dropped(self) -> None:
        """Leave the dropped runs for their next owner. If the journal can't be written yet, the poller tries again."""
        busy = set(self.threads.effectful.values()) if self.dropped else ()
        if leases := [lease for run_id, lease in self.dropped.items() if run_id not in busy]:
            with suppress(JournalError):
                await self.transact(lambda store: list(map(store.abandon, leases)))
                self.dropped = {run_id: lease for run_id, lease in self.dropped.items() if lease not in leases}

    def _start_polling(self) -> None:
        if self._poller is None or self._poller.done():
            self.watchdog.start()
            self._poller = self._loop.create_task(self._poll())
            self._poller.add_done_callback(lambda _: self.abort_if_cancelled())

    def abort_if_cancelled(self) -> None:
        """No run's code can reach the poller. If that was cancelled, so was every task: the program is ending."""
        if self._poller and self._poller.cancelling():
            self._abort()

    def _abort(self) -> None:
        for owner in self.owners.values():
            owner.abort(asyncio.CancelledError())

    async def _poll(self) -> None:
        checked_at = time.monotonic()
        while self.owners or self.dropped:
            await self.journal.await_notification("letters", POLL_SECONDS if self.owners else _EPOCH_CHECK_SECONDS / 2)
            # A journal that can't be read will soon fail a write too, and that ends its runs.
            with suppress(JournalError):
                await self.read_inbox()
                if self.journal.is_distributed and time.monotonic() > checked_at + _EPOCH_CHECK_SECONDS:
                    checked_at = time.monotonic()
                    await self._check_epochs()
            await self.abandon_dropped()

    async def _check_epochs(self) -> None:
        """Give up the runs that were taken over while this process was silent."""
        owners, name = dict(self.owners), self.journal.owner
        epochs = await self.read(lambda reader: reader.epochs_of(name))
        for run_id, owner in owners.items():
            owner.check_epoch(epochs.get(run_id))

    async def read_inbox(self) -> None:
        if self.owners and (name := self.journal.owner):
            self.deliver(await self.read(lambda reader: reader.inbox_of_owner(name)))

    def deliver(self, inbox: list[InboxMessage]) -> None:
        for item in inbox:
            if owner := self.owners.get(item.run_id):
                owner.deliver([item])

    def drain(self) -> None:
        self.is_draining = True
        self.journal.wake_listeners()
        if not self.owners:
            # It holds no outcome that an outage could lose.
            self.journal.fail_fast()
        for owner in self.owners.values():
            owner.drain()

    def submission_of(self, run_id: str) -> Submission | None:
        return self.running.get(run_id) or self._claiming.get(run_id)

    async def close(self, *, is_interrupted: bool = False) -> None:
        """Wait for the runs that are still owned to end or park."""
        try:
            if is_interrupted:
                self.journal.fail_fast()
                await end_lost_tasks()
            while self.running:
                for owner in self.owners.values():
                    owner.park_when_idle()
                await asyncio.wait([submission.task for submission in self.running.values()])
            await self.await_background()
        finally:
            self._abort()
            self.chunks.close()
            self.permits.close()
            for work in self._background:
                work.cancel()
            for task in filter(None, (*(submission.task for submission in self.running.values()), self._poller)):
                task.cancel()
            await self.cache.aclose()
            await self.journal.close(list(self.threads.effectful))

    def release(self) -> None:
        """Give up the journal and the threads, with no help from the event loop. It can be called again."""
        self.journal.start_closing(list(self.threads.effectful))
        self.threads.shutdown(wait=False)
        self.watchdog.close()


def current_host() -> Host:
    """The host of the workflow or step that is running."""
    host = current_scope().execution.services
    assert isinstance(host, Host)
    return host

"""Owns a run from its claim to its release: runs its code, and passes on the messages that others send it."""

import asyncio
import contextvars
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from jalon.common.futures import shield
from jalon.journal.errors import taken_over
from jalon.journal.format import entries as e
from jalon.journal.lease import Lease
from jalon.journal.queries.batches import Booking
from jalon.journal.rows import InboxMessage
from jalon.journal.store.store import Store
from jalon.journal.store.writer import defer_interrupt
from jalon.statemachine.core.clock import wait_at_most
from jalon.statemachine.core.engine.loading import AnyWorkflow, source_digest
from jalon.statemachine.core.engine.served import Served, is_servable
from jalon.statemachine.core.engine.supervisor import Supervisor
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.core.failures import capture
from jalon.statemachine.core.operations.workflow import WorkflowCall
from jalon.statemachine.core.runtime.execution import Execution, Recorder, Services
from jalon.statemachine.core.state import decisions
from jalon.statemachine.core.state.decisions import Purpose
from jalon.statemachine.core.state.history import History
from jalon.statemachine.core.views.run import Run

T = TypeVar("T")


class ClaimOptions(Struct, frozen=True):
    """How to go on with a run. One that `stays` is kept in memory through its waits, and is not parked."""

    purpose: Purpose
    stays: bool = False
    # Whether it is to be blamed if the process dies, provided that the host has no other run.
    alone: bool = False
    timeout_us: int | None = None
    limits: e.LimitValues = {}
    # How long to hold the run before starting it, to keep to a rate.
    booking: Booking | None = None
    # The run that is dispatching this one. It has none of the user's code, so this one can be alone beside it.
    dispatched_by: str | None = None
    # The run's epoch when it was found to be ready. The claim is refused if it has had an owner since.
    epoch: int | None = None
    # Its history is short and its workflow is given, so it is read in the claim's transaction and not before.
    is_short: bool = False
    # It has one of a dispatcher's slots, and gives that up rather than wait behind its key's backlog at a limiter.
    gives_way: bool = False
    # Called once the run is done, before that is committed. The commit then waits briefly for another run to start.
    on_done: Callable[[History], None] | None = None


class OwnerHost(Services, Protocol):
    """What an owner needs from its host, beyond what executions do."""

    near_us: int
    served: Served
    dropped: dict[str, Lease]

    async def abandon_dropped(self) -> None: ...

    def abort_if_cancelled(self) -> None: ...


class RunOwner:
    """`outcome` gets the run when it ends or parks, or sooner if a stop has only a step's thread left to wait for."""

    _supervisor: Supervisor | None = None
    _crash: BaseException | None = None
    _delay: asyncio.Event | None = None
    _must_run_again = _is_releasing = _is_draining = _parks_at_any_wait = False
    # The places at which it waits at limiters, if its last execution came to every wait.
    _parked_at: set[str] | None = None

    def __init__(
        self,
        host: OwnerHost,
        lease: Lease,
        history: History,
        workflow: AnyWorkflow,
        options: ClaimOptions,
        outcome: "asyncio.Future[Run[Any] | None]",
    ) -> None:
        self.lease = lease
        self.outcome = outcome
        self._host = host
        self._writer = host.journal.writer
        self._history = history
        self._recorder = Recorder(self._writer, lease, history, host.clock)
        self._workflow = workflow
        self._options = options
        self._is_alone = options.alone
        self._stays = options.stays
        self._has_tickets = history.has_awaited_limiter
        if options.booking and options.booking.delay_us:
            self._delay = asyncio.Event()
        self._writer.hold(lease, self._lose)

    async def run(self) -> None:
        """Work until the run has ended or parked and its inbox is empty, and then release it."""
        refusal: BaseException | None = None
        try:
            context = contextvars.copy_context()
            if self._delay and (booking := self._options.booking):
                # A message, a drain or the loss of the run ends the delay early.
                await wait_at_most(self._host.clock, booking.delay_us, self._delay)
            try:
                await self._work(self._options)
            except Refused as error:
                refusal = error
            while self._must_run_again or not await self._release():
                # The commit of an end drops the run's tickets at limiters, so it must come before the next are taken.
                await self._await_uncancelled(self._writer.flush())
                # In a task of its own, so that the code doesn't find context variables as it left them.
                again = asyncio.create_task(self._work(ClaimOptions("recover")), context=context.copy())
                await self._await_uncancelled(again)
        except BaseException as crash:
            self._host.dropped[self.lease.run_id] = self.lease
            self.abort(refusal := defer_interrupt(crash))
            if isinstance(crash, asyncio.CancelledError | GeneratorExit):
                raise
            await self._host.abandon_dropped()
        finally:
            self._writer.drop(self.lease)
        if refusal and not self.outcome.done():
            self.outcome.set_exception(refusal)
        self._set_outcome(is_owned=False)

    async def _work(self, options: ClaimOptions) -> None:
        """Execute the run's code once, if its state allows that."""
        if self._crash:
            raise self._crash
        self._must_run_again, self._parked_at = False, None
        root_record = self._history.root
        earlier = root_record.failure
        if (call := self._record_claim(options)) is None:
            if root_record.failure and root_record.failure is not earlier:
                self._host.failure_log(self.lease.run_id, self._history.created.workflow).run_failed(
                    root_record.failure
                )
            return
        execution = Execution(self._host, self._recorder)
        supervisor = self._supervisor = Supervisor(execution, self, stays=self._stays, near_us=self._host.near_us)
        execution.gives_way = self._options.gives_way
        if self._parks_at_any_wait:
            supervisor.park_at_any_wait()
        for request in self._history.open_requests():
            if not request.is_announced:
                execution.announce(request, may_repeat=True)
        await call.run_as_root(supervisor.root)
        if (root := supervisor.root).stop_level or (root.task and root.task.cancelling()):
            # The code ran in this task, so a cancellation that was meant for the code may still be pending.
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0)
            self._host.abort_if_cancelled()
        if root.busy:
            await self._await_uncancelled(supervisor.branches_ended())
        supervisor.record_end()
        self._supervisor = None
        self._has_tickets |= execution.is_limited
        if self._has_tickets and supervisor.has_parked_idle:
            self._parked_at = execution.parked_at
        if root_record.failure and root_record.failure is not earlier and not execution.crash:
            execution.failure_log.run_failed(root_record.failure)
        if execution.used_cache:
            await self._await_uncancelled(asyncio.create_task(execution.cache.aclose()))
        if execution.crash:
            raise execution.crash

    async def _await_uncancelled(self, future: "asyncio.Future[T]") -> T:
        """A step may have kept hold of this task, and cancel it late. Only the host's own end interrupts the owner."""
        while True:
            try:
                return await shield(future)
            except asyncio.CancelledError:
                self._host.abort_if_cancelled()
                if future.cancelled() or isinstance(self._crash, asyncio.CancelledError):
                    future.cancel()
                    raise

    def _record_claim(self, options: ClaimOptions) -> WorkflowCall[Any] | None:
        """Record what comes before the code, and return the call to run. None if no code is to run."""
        history, recorder, now = self._history, self._recorder, self._host.clock.now()
        if history.is_final:
            return None
        recorder.extend(decisions.record_crash(history))
        instead = decisions.instead_of_running(history, options.purpose, options.limits, self._is_draining, now)
        if instead is not None:
            recorder.extend(instead)
            return None
        source = source_digest(self._workflow)
        has_changed = history.has_other_source(source)
        lifted = decisions.retry_run(history, source_changed=has_changed)
        timeout_us = options.timeout_us
        if timeout_us is None and history.claim is None and history.deadline is None:
            timeout_us = history.created.timeout_us
        claimed = e.RunClaimed(
            self.lease.epoch,
            os.getpid(),
            source,
            source_changed=has_changed,
            alone=self._is_alone,
            lifts=options.purpose == "resume" or history.is_resume_requested,
            limits=options.limits,
            deadline=None if timeout_us is None else now + timeout_us,
            version=self._workflow.version if history.version is None else None,
        )
        # From now on no plain worker may run it, with its old code and without this engine's resources.
        if (served := self._host.served) and not history.served and is_servable(history.created):
            claimed.served = self._workflow.name if served.target_of(self._workflow) else None
        recorder.extend([claimed, *lifted])
        if history.created.is_unchecked and not history.checked_input:
            try:
                recorder.append(self._workflow.check_input(history.created))
            except InvalidInput as error:
                recorder.extend(decisions.fail_at_once(history.root, capture(error)))
                return None
        try:
            return self._workflow.recall(history)
        except InvalidInput as error:
            message = f"The run's recorded input no longer fits its workflow. {error}"
            failure = e.Failure("diverged", message.rstrip("."), note="Restore the code, then resume")
            recorder.extend(decisions.halt(history.root, failure))
            return None

    def report_stuck(self, execution: Execution) -> None:
        """The run stays ours while the thread lives, so that nobody doubts a step that may yet succeed."""

        def report(_: object) -> None:
            if not (self._crash or execution.crash):
                self._set_outcome(is_owned=True)

        execution.flush().add_done_callback(report)

    def read_inbox(self) -> "asyncio.Future[list[InboxMessage]]":
        def deliver(reading: "asyncio.Future[list[InboxMessage]]") -> None:
            self._lose(error) if (error := reading.exception()) else self.deliver(reading.result())

        now = self._host.clock.now()
        reading = self._writer.transact(lambda store: store.inbox_until(self.lease, now))
        reading.add_done_callback(deliver)
        return reading

    async def _release(self) -> bool:
        """False if messages came first. They are delivered, and the run is still ours."""
        self._is_releasing = True
        if self._has_tickets:
            self._host.permits.flush()
        on_done = self._options.on_done if self._history.root.state == "done" else None
        releasing = self._writer.transact(self._release_in, is_brief=True, may_linger=on_done is not None)
        if on_done:
            on_done(self._history)
        inbox = await self._await_uncancelled(releasing)
        if self._crash:
            raise self._crash
        if inbox:
            self._is_releasing = False
            self.deliver(inbox)
        return not inbox

    def _release_in(self, store: Store) -> list[InboxMessage]:
        inbox = store.release(self.lease)
        # A permit that came while the run was still owned has woken nobody.
        if self._has_tickets and not inbox and store.lock_run(self.lease.run_id) == self.lease.epoch:
            store.limiter_changes.append(lambda queue: queue.after_release(self.lease.run_id, self._parked_at))
        return inbox

    def deliver(self, inbox: list[InboxMessage]) -> None:
        for received in inbox:
            if not self._is_releasing and self._recorder.receive(received):
                self._act_on(received.message)

    def _act_on(self, message: e.Message) -> None:
        supervisor = self._supervisor
        self._end_delay()
        # A message that comes while the run is parking must not be left for a resume that nobody will make.
        self._must_run_again |= not supervisor or supervisor.is_parking or isinstance(message, e.CancelRequested)
        if supervisor:
            supervisor.receive(message)

    def stop(self, by: str) -> None:
        if not self._is_releasing:
            self._recorder.append(message := e.StopRequested(by))
            self._act_on(message)

    def park_when_idle(self) -> None:
        self._stays = False
        if self._supervisor:
            self._supervisor.park_when_idle()

    def park_at_any_wait(self) -> None:
        self._parks_at_any_wait = True
        if self._supervisor:
            self._supervisor.park_at_any_wait()

    def drain(self) -> None:
        self._is_draining = True
        self._end_delay()
        if self._supervisor:
            self._supervisor.drain()

    def note_other_run(self) -> None:
        """The host has claimed another run, which may be the one that kills the process."""
        history, self._is_alone = self._history, False
        # This is recorded only for a run that has died before. One death wrongly counted can't set a run aside.
        if (claim := history.claim) and claim.epoch == self.lease.epoch and history.deaths and not self._is_releasing:
            self._recorder.append(replace(claim, alone=False, source_changed=False))

    def check_epoch(self, epoch: int | None) -> None:
        """Compare with the journal's epoch. A run that only waits appends nothing, so it would miss a takeover."""
        if epoch != self.lease.epoch and not self._is_releasing:
            self._lose(taken_over(self.lease.run_id))

    def abort(self, error: BaseException) -> None:
        """Record nothing more, and interrupt the run's async steps at once: nobody is left to wait for them."""
        self._lose(error)
        if self._supervisor:
            self._supervisor.root.force()

    def _lose(self, error: BaseException) -> None:
        self._crash = self._crash or error
        self._end_delay()
        self._writer.drop(self.lease)
        if self._supervisor:
            self._supervisor.root.crash(error)

    def _end_delay(self) -> None:
        if self._delay:
            self._delay.set()

    def _set_outcome(self, *, is_owned: bool) -> None:
        if not self.outcome.done():
            lease, now, codec = self.lease, self._host.clock.now(), self._workflow.signature.result
            self.outcome.set_result(
                Run(lease.run_id, self._history, lease.head, is_owned=is_owned, now=now, codec=codec)
            )

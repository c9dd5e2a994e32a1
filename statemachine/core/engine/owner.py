"""One spell as a run's owner: from claiming it, through its code, to letting go with an empty inbox."""

import asyncio
import os
from typing import TYPE_CHECKING, Any, Final, Literal

from msgspec import Struct
from msgspec.structs import replace

from jalon.journal.errors import JournalError, taken_over
from jalon.journal.format import entries as e
from jalon.journal.lease import Lease
from jalon.journal.rows import InboxMessage
from jalon.journal.store.writer import defer_interrupt
from jalon.statemachine.core.engine.loading import AnyWorkflow, source_digest
from jalon.statemachine.core.engine.supervisor import Supervisor
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.core.operations.workflow import WorkflowCall
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.core.runtime.recorder import Recorder
from jalon.statemachine.core.state import decisions
from jalon.statemachine.core.state.decisions import lift_failures
from jalon.statemachine.core.state.history import History
from jalon.statemachine.core.views.run import Run

if TYPE_CHECKING:
    from jalon.statemachine.core.engine.host import Host

MAX_LONE_DEATHS: Final = 3
_CRASHING: Final = e.Failure(
    "crashing",
    f"Its process died {MAX_LONE_DEATHS} times while running it alone, with no progress",
    note="Find what kills it, then resume it by its id",
)

# `resume` lifts stops and failures. `run` lifts nothing, and `recover` also sets a crashing run aside.
Purpose = Literal["run", "resume", "recover"]


class ClaimOptions(Struct, frozen=True):
    purpose: Purpose
    stays: bool = False
    # Whether it is to be blamed if the process dies, provided that the engine has no other run.
    alone: bool = False
    timeout_us: int | None = None
    limits: dict[str, int] = {}
    # How long to hold the run before starting, for a batch's row that keeps its pass's rate.
    delay_us: int = 0


class RunOwner:
    def __init__(
        self, host: "Host", lease: Lease, history: History, workflow: AnyWorkflow, options: ClaimOptions
    ) -> None:
        self._host = host
        self._writer = host.journal.writer
        self._lease = lease
        self._history = history
        self._recorder = Recorder(self._writer, lease, history, host.clock)
        self._workflow = workflow
        self._options = options
        self._is_alone = options.alone
        self._stays = options.stays
        self._supervisor: Supervisor | None = None
        self._crash: BaseException | None = None
        self._turn = asyncio.Event()
        self._has_news = self._is_releasing = self._is_draining = False
        # Set before the tenure ends if a stop has only a step's thread left to wait for.
        self.outcome: asyncio.Future[Run[Any]] = asyncio.get_running_loop().create_future()
        self._writer.hold(lease, self._lose)

    async def serve(self) -> None:
        try:
            refusal = await self._work_until_released()
        except BaseException as crash:
            self._host.dropped[self._lease.run_id] = self._lease
            self._lose(refusal := defer_interrupt(crash))
            if self._supervisor:
                # Nobody is left to wait for its async steps, and the run is about to be another's.
                self._supervisor.run.root.force()
            if isinstance(crash, asyncio.CancelledError | GeneratorExit):
                raise
            await self._host.abandon_dropped()
        finally:
            self._writer.drop(self._lease)
        if refusal and not self.outcome.done():
            self.outcome.set_exception(refusal)
        self._announce(is_owned=False)

    async def _work_until_released(self) -> BaseException | None:
        refusal = None
        if self._options.delay_us:
            await self._wait_for_turn()
        try:
            await self._work(self._options)
        except Refused as error:
            refusal = error
        while self._has_news or not await self._release():
            await self._work(ClaimOptions("recover"))
        return refusal

    async def _wait_for_turn(self) -> None:
        """A message, a drain or the run's loss cuts it short."""
        clock = self._host.clock
        timer = clock.call_at(clock.now() + self._options.delay_us, self._turn.set)
        await self._turn.wait()
        timer.cancel()

    async def _work(self, options: ClaimOptions) -> None:
        if self._crash:
            raise self._crash
        self._has_news = False
        is_raised = any(self._history.limits.get(name) != value for name, value in options.limits.items())
        if not self._may_run(options.purpose, has_new_limits=is_raised):
            return
        history, workflow = self._history, self._workflow
        source = source_digest(workflow)
        has_changed = source != (history.claim or history.created).source
        lifted = []
        if history.root.has_outcome:
            lifted = lift_failures(history.root, source_changed=has_changed)
        self._recorder.extend([self._claim(options, source, has_changed), *lifted])
        try:
            call = workflow.recall(history)
        except InvalidInput as error:
            message = f"The run's recorded input no longer fits its workflow. {error}"
            failure = e.Failure("diverged", message.rstrip("."), note="Restore the code, then resume")
            self._recorder.extend(decisions.halt(history.root, failure))
        else:
            await self._run_code(call)

    def _may_run(self, purpose: Purpose, *, has_new_limits: bool) -> bool:
        """Record what needs no code, and say whether the code is to run."""
        history, root, record = self._history, self._history.root, self._recorder.extend
        if history.is_final:
            return False
        record(decisions.record_crash(history))
        reason = root.failure.reason if root.failure else None
        if history.cancel and (root.has_outcome or root.state == "pending"):
            record(decisions.cancel_run(history))
            return False
        if purpose == "resume" or (reason == "budget" and has_new_limits):
            return True
        is_held = reason not in (None, "interrupted", "diverged" if purpose == "run" else None)
        if is_held and not (history.cancel and not history.stop and reason != "diverged"):
            return False
        if history.stop:
            record(decisions.halt(root, decisions.stopped(history.stop)))
        elif purpose == "recover" and history.lone_deaths >= MAX_LONE_DEATHS:
            record(decisions.halt(root, _CRASHING))
        elif not self._is_draining:
            return True
        elif reason == "interrupted":
            # Whoever looks for work looks among the runs that wait, not those in error.
            record([decisions.move(root, "resume")])
            record([decisions.move(root, "wait"), e.RunParked(self._host.clock.now())])
        elif root.state == "waiting" and history.wake_at is None:
            # Its last owner may have died in a wait. Letting go would erase the only sign that it needs another.
            record([e.RunParked(self._host.clock.now())])
        return False

    def _claim(self, options: ClaimOptions, source: str, has_changed: bool) -> e.RunClaimed:
        timeout_us = options.timeout_us
        if timeout_us is None and self._history.claim is None:
            timeout_us = self._history.created.timeout_us
        return e.RunClaimed(
            self._lease.epoch,
            os.getpid(),
            source,
            source_changed=has_changed,
            alone=self._is_alone,
            lifts=options.purpose == "resume",
            limits=options.limits,
            deadline=None if timeout_us is None else self._host.clock.now() + timeout_us,
        )

    def is_pass_of(self, row: History) -> bool:
        return row.created.batch is not None and self._history.created.pass_of == row.created.batch

    def note_company(self) -> None:
        """The engine has taken up another run, which may be the one that kills the process."""
        history, self._is_alone = self._history, False
        # Recorded only for a run that has died before. One death wrongly counted can't set a run aside.
        if (claim := history.claim) and claim.epoch == self._lease.epoch and history.deaths and not self._is_releasing:
            self._recorder.append(replace(claim, alone=False, source_changed=False))

    async def _run_code(self, call: WorkflowCall[Any]) -> None:
        run = Execution(self._host, self._recorder)
        supervisor = self._supervisor = Supervisor(run, self._read_inbox, stays=self._stays)
        for request in self._history.open_requests():
            if not request.is_announced:
                self._host.announce(run, request, may_repeat=True)
        supervisor.start(call)
        await supervisor.watch(but_for_threads=True)
        supervisor.record_ending()
        if run.root.busy:
            # The run stays ours while the thread lives, so that nobody doubts a step that may yet succeed.
            await self._recorder.flush()
            if not run.crash:
                self._announce(is_owned=True)
            await supervisor.watch(but_for_threads=False)
        self._supervisor = None
        await run.cache.aclose()
        if run.crash:
            raise run.crash

    async def _read_inbox(self) -> None:
        now = self._host.clock.now()
        try:
            inbox = await self._writer.transact(lambda store: store.inbox_until(self._lease, now))
        except JournalError as error:
            self._lose(error)
        else:
            self.deliver(inbox)

    async def confirm(self) -> None:
        """Make sure that the run is still ours, or give it up."""
        try:
            await self._writer.transact(lambda store: store.confirm(self._lease))
        except JournalError as error:
            self._lose(error)

    def check_epoch(self, epoch: int | None) -> None:
        """Given the journal's word, read since this tenure began. One that only waits has no append to tell it."""
        if epoch != self._lease.epoch and not self._is_releasing:
            self._lose(taken_over(self._lease.run_id))

    async def _release(self) -> bool:
        self._is_releasing = True
        inbox = await self._writer.transact(lambda store: store.release(self._lease), is_brief=True)
        if self._crash:
            raise self._crash
        if not inbox:
            return True
        self._is_releasing = False
        self.deliver(inbox)
        return False

    def deliver(self, inbox: list[InboxMessage]) -> None:
        for item in inbox:
            if not self._is_releasing and self._recorder.receive(item):
                self._act_on(item.message)

    def _act_on(self, message: e.Message) -> None:
        supervisor = self._supervisor
        self._turn.set()
        # What comes as the run is parking must not be left for a resume that nobody was told to run.
        self._has_news |= supervisor is None or supervisor.is_parking or isinstance(message, e.CancelRequested)
        if supervisor:
            supervisor.receive(message)

    def stop(self, by: str) -> None:
        if not self._is_releasing:
            self._recorder.append(message := e.StopRequested(by))
            self._act_on(message)

    def park_when_idle(self) -> None:
        self._stays = False
        if self._supervisor:
            self._supervisor.stays = False
            self._supervisor.run.changed.set()

    def drain(self) -> None:
        self._is_draining = True
        self._turn.set()
        if self._supervisor:
            self._supervisor.drain()

    def _lose(self, error: BaseException) -> None:
        self._crash = self._crash or error
        self._turn.set()
        self._writer.drop(self._lease)
        if self._supervisor:
            self._supervisor.run.give_up(error)

    def _announce(self, *, is_owned: bool) -> None:
        if not self.outcome.done():
            lease, now, codec = self._lease, self._host.clock.now(), self._workflow.signature.result
            self.outcome.set_result(
                Run(lease.run_id, self._history, lease.head, is_owned=is_owned, now=now, codec=codec)
            )

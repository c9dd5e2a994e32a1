"""What a front end's code needs inside a run. To create, run or inspect other runs, use `runs`.

A front end turns something that a user wrote, such as an agent or a program, into an ordinary `Workflow`, and
imports the core only from these two modules. Its code runs again at each resume, so it follows three rules:

- Whatever touches the outside world is a `Step`, whose `effect` says what may be done after a crash.
- Whatever could differ next time is recorded before it is acted on, with `remember` or `find_out`.
- Paused runs rely on the order, names and arguments of its durable calls.

A "machine" is one workflow or branch of a run, and "this machine" is the one whose code or step is running.
"""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from msgspec import Raw

from jalon.journal.format import entries as e
from jalon.journal.values.codec import JSON, Codec
from jalon.statemachine.core.clock import Duration, to_microseconds
from jalon.statemachine.core.engine import relocation
from jalon.statemachine.core.engine.loading import import_plug_in
from jalon.statemachine.core.engine.schemas import schema_problem
from jalon.statemachine.core.errors import (
    Expired,
    GaveUp,
    InvalidInput,
    NotApplied,
    OutcomeUnknown,
    Refused,
    Rejected,
    StepFailed,
)  # fmt: skip
from jalon.statemachine.core.failures import capture, is_interrupt
from jalon.statemachine.core.operations.attempt import NOT_AUTHORIZED
from jalon.statemachine.core.operations.branching import InlineBranch
from jalon.statemachine.core.operations.declared import Machine
from jalon.statemachine.core.operations.groups import DEFAULT_CONCURRENCY, GroupCall, parallel, race
from jalon.statemachine.core.operations.limiter import ConfiguredLimiter
from jalon.statemachine.core.operations.reporting import log
from jalon.statemachine.core.operations.requests import ApproveCall, answer_codec, approve, ask
from jalon.statemachine.core.operations.retry import Retry
from jalon.statemachine.core.operations.step import Step, step
from jalon.statemachine.core.operations.values import ValueCall
from jalon.statemachine.core.operations.waits import signal, sleep
from jalon.statemachine.core.operations.workflow import Workflow, WorkflowCall, workflow
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.context import RUNNING, StepContext, current, current_scope
from jalon.statemachine.core.runtime.execution import ResourceCache
from jalon.statemachine.core.runtime.scheduler import StopLevel
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.runtime.turns import read_messages
from jalon.statemachine.core.state import records
from jalon.statemachine.core.state.budgets import LIMIT_NAMES, Budget, Limits
from jalon.statemachine.core.state.history import History, fold
from jalon.statemachine.core.state.money import from_nanos, show_amount, to_nanos
from jalon.statemachine.core.text import storable_text

# Offered beside the functions defined below.
__all__ = [  # noqa: RUF022
    # Steps and workflows.
    "Call", "Machine", "Retry", "Step", "Workflow", "WorkflowCall", "current", "log", "parallel", "race", "step",
    "workflow",
    # Waiting for people, signals and time.
    "ApproveCall", "Duration", "answer_codec", "approve", "ask", "signal", "sleep", "to_microseconds",
    # Errors.
    "NOT_AUTHORIZED", "Expired", "GaveUp", "InvalidInput", "NotApplied", "OutcomeUnknown", "Refused", "Rejected",
    "StepFailed", "capture", "is_interrupt",
    # Limits, what a run has recorded, and what users supply.
    "LIMIT_NAMES", "ConfiguredLimiter", "Limits", "from_nanos", "show_amount", "to_nanos",
    "History", "fold", "read_messages", "records", "import_plug_in", "schema_problem", "storable_text",
]  # fmt: skip

T = TypeVar("T")


# The run, as workflow code and steps see it.


def current_run_id() -> str:
    return current_scope().execution.id


def run_history() -> History:
    """All that the run has recorded, such as its first entry, `created`. It grows with the run: only read it."""
    return current_scope().history


def run_folder() -> str:
    """The run's working directory, as it was recorded. A served run has that of the process that serves it."""
    history = run_history()
    return os.getcwd() if history.served else history.created.cwd


def local_path(recorded: str) -> str:
    """Where a recorded path is on this computer, since a worker may have the project in another folder."""
    return relocation.current.path(recorded)


def recorded_path(local: str) -> str:
    """The reverse of `local_path`: the path to record, which other computers know too."""
    return relocation.current.back.path(local)


def journal_path() -> Path:
    return current_scope().execution.services.journal.path


def owner_epoch() -> int:
    """Once the run's row in the journal has another epoch, another process has taken the run over."""
    return current_scope().execution.lease.epoch


def is_lost() -> bool:
    """Whether this process can record nothing more for the run, as after a takeover or a failed write."""
    return current_scope().execution.crash is not None


async def is_still_owner() -> bool:
    """Like `not is_lost()`, but it asks the journal first if this process may have been silent for too long."""
    execution = current_scope().execution
    while execution.lease.may_have_lapsed and not execution.crash:
        await execution.confirm_ownership()
    return not execution.crash


async def flush() -> None:
    """Wait until all that the run has recorded is on disk, or the run is lost."""
    await current_scope().execution.flush()


def is_run_ending() -> bool:
    """Whether the run has been stopped, cancelled or lost."""
    return current_scope().root.is_halted or run_history().cancel is not None


def report_progress(value: Raw) -> None:
    """Record JSON that says how far the run has got. It takes no position."""
    current_scope().execution.append(e.ProgressReported(value))


def run_cache() -> ResourceCache:
    """Holds connections and processes until the run ends or parks, and then closes them."""
    return current_scope().execution.cache


def engine_cache() -> ResourceCache:
    """Holds clients that all of an engine's runs share, until the engine closes."""
    return current_scope().execution.services.cache


def is_replay() -> bool:
    """Whether the code is only being compared with a history, as by `jalon replay`. A resume is not that."""
    return current_scope().execution.is_verifying


def clock_us() -> int:
    """The engine's time, which is not recorded."""
    return current_scope().execution.now()


# This machine, and what it has recorded.


def machine_record() -> records.MachineRecord:
    return current_scope().record


def next_position() -> int:
    """In workflow code: the position that this machine's next durable call will take."""
    # Not through `current_scope`, since an interpreter asks at every statement.
    return RUNNING.get().position  # type: ignore[union-attr]


def next_recorded() -> records.Operation | None:
    """What an earlier pass through the code recorded for the next durable call. None if that call is new."""
    return machine_record().operations.get(next_position())


def last_recorded() -> records.Operation | None:
    """The record of the call last awaited. In a step or its `authority`, that step's, with its earlier attempts."""
    running = RUNNING.get()
    position = running.position if isinstance(running, StepContext) else next_position() - 1
    return machine_record().operations.get(position)


def may_have_applied() -> bool:
    """In a step's `authority`: whether an earlier attempt of the step may have taken effect."""
    earlier = last_recorded()
    return isinstance(earlier, records.StepRecord) and earlier.intent.key in run_history().unsettled


def has_doubts() -> bool:
    """Whether a step of this machine, or under it, may have taken effect with no outcome. This changes with time."""
    under = f"{current_scope().path.rstrip('/')}/"
    return any(f"{each.intent.path}/".startswith(under) for each in run_history().unsettled.values())


def is_halted_alone() -> bool:
    """Whether this machine is being halted while its run goes on, which happens when its own time is up."""
    scope = current_scope()
    return scope.is_halted and not scope.root.is_halted


# Recording values.


def remember(name: str, codec: Codec, value: T, note: str = "") -> Call[T]:
    """Record a value, with a `note` for the logs. A resume gets the recorded value, whatever it passes here.

    Two names are shown with the run: `records.ABOUT`, for a dict of facts about this machine, and `records.EXPECTED`,
    for a list of child workflows to show as pending.
    """
    return ValueCall(name, codec, lambda _: (value, note))


def find_out(name: str, codec: Codec, look: Callable[[], Awaitable[tuple[T, str]]]) -> Call[T]:
    """Record the value and note that `look` gives. It must have no effect, and takes no budget or commit of its own."""
    return _LookCall(name, codec, look)


class _LookCall(ValueCall[T]):
    def __init__(self, name: str, codec: Codec, look: Callable[[], Awaitable[tuple[T, str]]]) -> None:
        super().__init__(name, codec, lambda _: self._found)
        self._look = look

    async def perform(self, scope: Scope, position: int) -> T:
        if position not in scope.record.operations:
            scope.check_may_go_on()
            with scope.scheduler.awaiting_io:
                value, note = await self._look()
            self._found: tuple[T, str] = (value, storable_text(note))
        return await super().perform(scope, position)


# Running side by side, and waiting.


def inline_branches(named: Sequence[tuple[str, Callable[[], Awaitable[T]]]]) -> Call[list[T]]:
    """Run functions side by side. Their calls are shown as this machine's own, not as those of child workflows."""
    calls: list[Call[Any]] = [InlineBranch(storable_text(name, 80), body) for name, body in named]
    return cast(Call[list[T]], GroupCall("errands", calls, DEFAULT_CONCURRENCY))


class Latch:
    """An `asyncio.Event` for inline branches. Nothing is recorded, since a replay opens it at the same place."""

    def __init__(self) -> None:
        self._is_open = False
        self._topic = ("latch", str(id(self)))

    def open(self) -> None:
        self._is_open = True
        current_scope().scheduler.announce(self._topic)

    async def passed(self) -> None:
        while not self._is_open:
            await current_scope().suspend(self._topic, None)


def until(is_time: Callable[[], Awaitable[bool]], *, every_seconds: float) -> Call[None]:
    """Wait for something outside the run. `is_time` is polled while the run is in memory, and at each resume."""
    return _UntilCall(is_time, every_seconds)


class _UntilCall(ValueCall[None]):
    def __init__(self, is_time: Callable[[], Awaitable[bool]], every_seconds: float) -> None:
        super().__init__("news", JSON, lambda _: (None, ""))
        self._is_time = is_time
        self._every_seconds = every_seconds

    async def perform(self, scope: Scope, position: int) -> None:
        scheduler, topic = scope.scheduler, ("until", str(id(self)))
        while position not in scope.record.operations:
            scope.check_may_go_on()
            with scheduler.awaiting_io:
                if await self._is_time():
                    break
            timer = scheduler.loop.call_later(self._every_seconds, scheduler.announce, topic)
            try:
                await scope.suspend(topic, None)
            finally:
                timer.cancel()
        await super().perform(scope, position)


# Limits. They are not recorded, so the code sets them again at each resume.


def add_limits(limits: Mapping[str, int], advice: str) -> None:
    """Limit this machine and its children. The lowest limit in force wins; `advice` says how to raise these."""
    if limits:
        current_scope().keep_within(Budget(machine_record(), limits, None, advice))


def limit_time(timeout_us: int) -> None:
    """End this machine that long after its start. At the root, the run's own time-out replaces it."""
    scope = current_scope()
    if scope.path != e.ROOT or scope.history.deadline is None:
        scope.keep_within(Budget(scope.record, {}, scope.record.started_at + timeout_us))


def host_limit(name: str) -> int:
    """One of the limits that hold for a whole run, such as `max_branches`."""
    return current_scope().execution.host_limit(name)


def assume_host_limits(limits: Mapping[str, int]) -> None:
    """Set those limits on the whole run, except any that whoever started or resumed it has given."""
    current_scope().execution.assume_host_limits(limits)


def halt(failure: e.Failure) -> BaseException:
    """End the run with an error that its code can't catch, and that a resume can get past. Raise what this returns."""
    scope = current_scope()
    scope.root.end_with(failure, StopLevel.DRAIN)
    return scope.unwind()


def count_statements(total: int) -> None:
    """Charge `max_steps` for this machine's `total` statements so far, less those already charged, if it is limited."""
    scope = current_scope()
    new = total - scope.record.statements
    lefts = [left for _, budget in scope.budgets if (left := budget.left("max_steps")) is not None]
    if new <= 0 or not lefts or scope.execution.is_verifying or scope.position <= scope.record.last_position:
        return
    scope.begin()
    if charged := max(min(new, *lefts), 0):
        scope.execution.append(e.StatementsCounted(scope.path, scope.position, scope.record.statements + charged))
        for _, budget in scope.budgets:
            budget.spent["max_steps"] += charged
    if charged < new:
        # None is left, so this is refused.
        scope.begin("max_steps")

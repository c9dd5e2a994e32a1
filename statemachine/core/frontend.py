"""What front ends need of the core beyond the public calls, so that none grows an engine of its own."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from jalon.journal.format import entries as e
from jalon.journal.values.codec import JSON, Codec
from jalon.statemachine.core.operations.branches import InlineBranch
from jalon.statemachine.core.operations.groups import DEFAULT_CONCURRENCY, GroupCall
from jalon.statemachine.core.operations.values import ValueCall
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.context import current_scope as current_scope
from jalon.statemachine.core.runtime.scheduler import StopLevel
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.budgets import Budget
from jalon.statemachine.core.state.records import ABOUT, EXPECTED
from jalon.statemachine.core.text import storable_text

T = TypeVar("T")

_NAMES = Codec(list[str])
_FACTS = Codec(dict[str, str])


def remember(name: str, codec: Codec, value: T) -> Call[T]:
    """Record a value. A replay gets the recorded one, whatever the code would give by then."""
    return ValueCall(name, codec, lambda _: (value, ""))


def find_out(name: str, codec: Codec, look: Callable[[], Awaitable[tuple[T, str]]]) -> Call[T]:
    """Record what `look` finds, and its line for the logs. It has no effect, and uses no budget or commit."""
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


def expect(names: Sequence[str]) -> Call[list[str]]:
    """Show child workflows of these names as `pending` until one starts."""
    return remember(EXPECTED, _NAMES, list(names))


def about(**facts: str) -> Call[dict[str, str]]:
    """Facts to show beside this machine, such as an agent's model."""
    return ValueCall(ABOUT, _FACTS, lambda _: (facts, ", ".join(f"{name} {text}" for name, text in facts.items())))


def inline_branches(named: Sequence[tuple[str, Callable[[], Awaitable[T]]]]) -> Call[list[T]]:
    """Run parts of this machine's own work side by side. What they do is shown as this machine's."""
    calls: list[Call[Any]] = [InlineBranch(storable_text(name, 80), body) for name, body in named]
    return cast(Call[list[T]], GroupCall("errands", calls, DEFAULT_CONCURRENCY))


def limit_time(timeout_us: int) -> None:
    """End this machine that long after its start. At the root, the run's own time-out replaces it."""
    scope = current_scope()
    if scope.path != e.ROOT or scope.execution.history.deadline is None:
        scope.keep_within(Budget(scope.record, {}, scope.record.started_at + timeout_us))


def until(is_time: Callable[[], Awaitable[bool]], *, every_seconds: float) -> Call[None]:
    """Wait for something outside the run. It is looked for while the run is live, and at each resume."""
    return _UntilCall(is_time, every_seconds)


class _UntilCall(ValueCall[None]):
    def __init__(self, is_time: Callable[[], Awaitable[bool]], every_seconds: float) -> None:
        super().__init__("news", JSON, lambda _: (None, ""))
        self._is_time = is_time
        self._every_seconds = every_seconds

    async def perform(self, scope: Scope, position: int) -> None:
        run, topic = scope.execution, ("until", str(id(self)))

        def look_again() -> None:
            run.scheduler.announce(topic)

        while position not in scope.record.operations:
            scope.check_may_go_on()
            with run.scheduler.awaiting_io:
                if await self._is_time():
                    break
            timer = run.scheduler.loop.call_later(self._every_seconds, look_again)
            try:
                await scope.suspend(topic, None)
            finally:
                timer.cancel()
        await super().perform(scope, position)


class Latch:
    """Lets one errand wait for another. Nothing is recorded: a replay opens it at the same place."""

    def __init__(self) -> None:
        self._is_open = False
        self._topic = ("latch", str(id(self)))

    def open(self) -> None:
        self._is_open = True
        run = current_scope().execution
        run.scheduler.announce(self._topic)

    async def passed(self) -> None:
        while not self._is_open:
            await current_scope().suspend(self._topic, None)


def halt(failure: e.Failure) -> BaseException:
    """End the run for now, wherever its replay has got to. Raise what this gives."""
    scope = current_scope()
    scope.root.end_with(failure, StopLevel.DRAIN)
    return scope.unwind()


def has_doubts() -> bool:
    """Whether a step of this machine, or under it, may have taken effect unseen. This changes with time."""
    scope = current_scope()
    under = f"{scope.path.rstrip('/')}/"
    return any(f"{step.intent.path}/".startswith(under) for step in scope.execution.history.unsettled.values())


def add_limits(scope: Scope, limits: Mapping[str, int], advice: str) -> None:
    """They hold beside those in force, so the lowest wins. `advice` says how to go on once one is reached."""
    if limits:
        scope.keep_within(Budget(scope.record, limits, None, advice))


def count_statements(scope: Scope, total: int) -> None:
    """Charge to max_steps those of a machine's `total` statements that are new. With no such limit, nothing is kept."""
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

"""What front ends need of the core beyond the public calls, so that none grows an engine of its own."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar, cast

from jalon.journal import entries as e
from jalon.journal.codec import JSON, Codec
from jalon.statemachine.core.branches import Errand
from jalon.statemachine.core.budgets import Budget
from jalon.statemachine.core.calls import RUNNING, Call
from jalon.statemachine.core.failures import storable_text
from jalon.statemachine.core.groups import DEFAULT_CONCURRENCY, GroupCall
from jalon.statemachine.core.machine import Freeze, Machine
from jalon.statemachine.core.recorded import ValueCall
from jalon.statemachine.core.records import ABOUT, EXPECTED

T = TypeVar("T")

_NAMES = Codec(list[str])
_FACTS = Codec(dict[str, str])


def running_machine() -> Machine:
    machine = RUNNING.get()
    assert isinstance(machine, Machine), "only workflow code has a machine"
    return machine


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

    async def perform(self, machine: Machine, position: int) -> T:
        if position not in machine.record.operations:
            machine.check_may_go_on()
            with machine.run.outside:
                value, note = await self._look()
            self._found: tuple[T, str] = (value, storable_text(note))
        return await super().perform(machine, position)


def expect(names: Sequence[str]) -> Call[list[str]]:
    """Show child workflows of these names as `pending` until one starts."""
    return remember(EXPECTED, _NAMES, list(names))


def about(**facts: str) -> Call[dict[str, str]]:
    """Facts to show beside this machine, such as an agent's model."""
    return ValueCall(ABOUT, _FACTS, lambda _: (facts, ", ".join(f"{name} {text}" for name, text in facts.items())))


def errands(named: Sequence[tuple[str, Callable[[], Awaitable[T]]]]) -> Call[list[T]]:
    """Run parts of this machine's own work side by side. What they do is shown as this machine's."""
    calls: list[Call[Any]] = [Errand(storable_text(name, 80), body) for name, body in named]
    return cast(Call[list[T]], GroupCall("errands", calls, DEFAULT_CONCURRENCY))


def limit_time(timeout_us: int) -> None:
    """End this machine that long after its start. At the root, the run's own time-out replaces it."""
    machine = running_machine()
    if machine.path != e.ROOT or machine.run.history.deadline is None:
        machine.keep_within(Budget(machine.record, {}, machine.record.started_at + timeout_us))


def until(is_time: Callable[[], Awaitable[bool]], *, every_seconds: float) -> Call[None]:
    """Wait for something outside the run. It is looked for while the run is live, and at each resume."""
    return _UntilCall(is_time, every_seconds)


class _UntilCall(ValueCall[None]):
    def __init__(self, is_time: Callable[[], Awaitable[bool]], every_seconds: float) -> None:
        super().__init__("news", JSON, lambda _: (None, ""))
        self._is_time = is_time
        self._every_seconds = every_seconds

    async def perform(self, machine: Machine, position: int) -> None:
        run, topic = machine.run, ("until", str(id(self)))

        def look_again() -> None:
            run.agenda.announce(topic, 0)
            run.changed.set()

        while position not in machine.record.operations:
            machine.check_may_go_on()
            with run.outside:
                if await self._is_time():
                    break
            timer = run.loop.call_later(self._every_seconds, look_again)
            try:
                await machine.rest(topic, None)
            finally:
                timer.cancel()
        await super().perform(machine, position)


class Latch:
    """Lets one errand wait for another. Nothing is recorded: a replay opens it at the same place."""

    def __init__(self) -> None:
        self._is_open = False
        self._topic = ("latch", str(id(self)))

    def open(self) -> None:
        self._is_open = True
        run = running_machine().run
        run.agenda.announce(self._topic, 0)
        run.changed.set()

    async def passed(self) -> None:
        while not self._is_open:
            await running_machine().rest(self._topic, None)


def halt(failure: e.Failure) -> BaseException:
    """End the run for now, wherever its replay has got to. Raise what this gives."""
    machine = running_machine()
    machine.run.root.end_with(failure, Freeze.DRAIN)
    return machine.unwind()


def has_doubts() -> bool:
    """Whether a step of this machine, or under it, may have taken effect unseen. This changes with time."""
    machine = running_machine()
    under = f"{machine.path.rstrip('/')}/"
    return any(f"{step.intent.path}/".startswith(under) for step in machine.run.history.unsettled.values())

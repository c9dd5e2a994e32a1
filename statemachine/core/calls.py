"""Lazy calls. One does nothing until a workflow awaits it, which gives it its position."""

import asyncio
import sys
from collections.abc import Coroutine, Generator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Final, NoReturn, TypeVar

from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.machine import Machine

if TYPE_CHECKING:
    from jalon.statemachine.core.flights import StepContext

T_co = TypeVar("T_co", covariant=True)

_PACKAGE: Final = __name__.rpartition(".")[0]
# The machine whose code is running, or the step.
RUNNING: Final[ContextVar["Machine | StepContext | None"]] = ContextVar("jalon", default=None)


class Call(Coroutine[Any, Any, T_co]):
    """A durable operation that has not run yet.

    It is a coroutine only so that asyncio accepts it as a task, and we can then say what to use instead.
    """

    name: str
    _builder: Machine | None = None
    _is_taken = False

    def __init__(self, name: str) -> None:
        self.name = name
        machine = RUNNING.get()
        if isinstance(machine, Machine):
            self._builder = machine
            machine.unrun[id(self)] = f"{name} ({_user_line()})"

    def __del__(self) -> None:
        if self._builder and not self._builder.unwinding:
            self._builder.refuse(never_run(self._builder.unrun.pop(id(self))))

    def __repr__(self) -> str:
        return f"<call of {self.name}>"

    def prepare(self) -> None:
        """Check and copy the arguments, once. A call that fails here takes no position."""

    async def perform(self, machine: Machine, position: int) -> T_co:
        raise NotImplementedError

    def describe(self) -> str:
        return f"jalon.{self.name}()"

    def take(self) -> None:
        """Mark the call as being run, by an `await` or by a group."""
        if self._is_taken:
            raise InvalidInput(f"This call of {self.name} has already been run. Call it again for a new one.")
        self._is_taken = True
        self.close()

    def close(self) -> None:
        if self._builder:
            del self._builder.unrun[id(self)]
            self._builder = None

    def __await__(self) -> Generator[Any, Any, T_co]:
        machine = RUNNING.get()
        if not isinstance(machine, Machine) or asyncio.current_task() is not machine.task:
            self._refuse()
        self.take()
        return machine.perform(self).__await__()

    def send(self, value: object) -> NoReturn:
        self._refuse()

    def throw(self, error: Any, *_: Any) -> NoReturn:
        self.close()
        raise error

    def _refuse(self) -> NoReturn:
        self.close()
        running = RUNNING.get()
        if running is None:
            raise InvalidInput(
                f"{self.name} is a durable call, and was awaited outside any workflow. Run a workflow with "
                "jalon.run(...) or engine.run(...); a step's plain function is its `.fn`."
            )
        if isinstance(running, Machine):
            raise running.refuse(
                f"{self.name} was run in a bare asyncio task, whose timing no replay could repeat. "
                "Use jalon.gather, jalon.parallel or jalon.race."
            )
        raise InvalidInput(
            f"{self.name} was awaited inside the step {running.name}, and a step can't make durable calls. "
            "Await it in the workflow (with jalon.gather, to run several at once), or call a step's `.fn`."
        )


def never_run(call: str) -> str:
    return f"The call of {call} was never run. Await it, or pass it to jalon.gather."


def _user_line() -> str:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"

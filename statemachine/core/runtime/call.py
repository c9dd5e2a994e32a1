"""Lazy calls. One does nothing until a workflow awaits it, which gives it its position."""

import asyncio
import os
import sys
from collections.abc import Coroutine, Generator
from types import CodeType
from typing import TYPE_CHECKING, Any, Final, NoReturn, TypeVar

from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.runtime.context import RUNNING
from jalon.statemachine.core.runtime.scope import Scope

if TYPE_CHECKING:
    pass

T_co = TypeVar("T_co", covariant=True)

# A call's name, and the code and instruction that built it. Its line is looked up only if it is never run.
Origin = tuple[str, CodeType, int]

_CORE: Final = os.path.dirname(__file__) + os.sep


class Call(Coroutine[Any, Any, T_co]):
    """A durable operation that has not run yet.

    It is a coroutine only so that asyncio accepts it as a task, and we can then say what to use instead.
    """

    name: str
    _builder: Scope | None = None
    _is_taken = False

    def __init__(self, name: str) -> None:
        self.name = name
        scope = RUNNING.get()
        if type(scope) is Scope:
            self._builder = scope
            # Past the constructors, and the function that called them: all are ours.
            frame = sys._getframe(3)
            while frame.f_code.co_filename.startswith(_CORE) and frame.f_back:
                frame = frame.f_back
            scope.unrun[id(self)] = name, frame.f_code, frame.f_lasti

    def __del__(self) -> None:
        if self._builder and not self._builder.unwinding:
            self._builder.refuse(never_run(self._builder.unrun.pop(id(self))))

    def __repr__(self) -> str:
        return f"<call of {self.name}>"

    def prepare(self) -> None:
        """Check and copy the arguments, once. A call that fails here takes no position."""

    async def perform(self, scope: Scope, position: int) -> T_co:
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
        if builder := self._builder:
            self._builder = None
            del builder.unrun[id(self)]

    def __await__(self) -> Generator[Any, Any, T_co]:
        scope = RUNNING.get()
        if type(scope) is not Scope or asyncio.current_task(scope.execution.loop) is not scope.task:
            self._refuse()
        self.take()
        return scope.perform(self).__await__()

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
        if isinstance(running, Scope):
            raise running.refuse(
                f"{self.name} was run in a bare asyncio task, whose timing no replay could repeat. "
                "Use jalon.gather, jalon.parallel or jalon.race."
            )
        raise InvalidInput(
            f"{self.name} was awaited inside the step {running.name}, and a step can't make durable calls. "
            "Await it in the workflow (with jalon.gather, to run several at once), or call a step's `.fn`."
        )


def never_run(origin: Origin) -> str:
    name, code, offset = origin
    line = next(line for start, end, line in code.co_lines() if start <= offset < end)
    return f"The call of {name} ({code.co_filename}:{line}) was never run. Await it, or pass it to jalon.gather."

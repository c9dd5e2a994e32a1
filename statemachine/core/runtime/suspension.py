"""Suspending code that catches every exception and goes on, which nothing can end."""

import asyncio
import types
from collections.abc import Awaitable, Generator
from typing import Any, Final, TypeVar

from jalon.statemachine.core.errors import Unwind

T = TypeVar("T")

_DETACH: Final = object()


def never_free(code: object) -> None:
    """Keep a coroutine or a task in memory, even at exit.

    Freeing it would raise GeneratorExit in the code, which would catch that too. It would then loop for ever in
    whichever thread collected it, or make its calls in whichever run was at work.
    """
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))


async def suspend_task() -> None:
    """Wait until cancelled, in a task that is never freed."""
    never_free(asyncio.current_task())
    await asyncio.get_running_loop().create_future()


@types.coroutine
def detach() -> Generator[Any, Any, None]:
    """Suspend the code under the nearest `detachable` for good."""
    yield _DETACH


@types.coroutine
def detachable(code: Awaitable[T]) -> Generator[Any, Any, T]:
    """Await `code`. If it detaches, raise Unwind in its place, so that the task can go on and release the run."""
    running = code.__await__()
    resume: Any = running.send
    given: object = None
    while True:
        try:
            awaited = resume(given)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            # An exception must not be in a cycle with this frame.
            given = None
        if awaited is _DETACH:
            never_free(running)
            raise Unwind
        try:
            resume, given = running.send, (yield awaited)
        except GeneratorExit:
            running.close()
            raise
        except BaseException as error:
            resume, given = running.throw, error

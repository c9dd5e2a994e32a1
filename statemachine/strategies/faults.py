"""A program's errors. Each has a code, which is its recorded type, and a family that a skill may catch."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable
from typing import Any, Final

from jalon.specs.language.compiled import Family
from jalon.statemachine.core.frontend import GaveUp, is_interrupt


class Fault(Exception):
    """One of no family, such as a limit, is never caught."""


class Lasting(Fault):
    """It follows from what the run has recorded, its program and options included, so a resume would meet it again."""


class BusinessFault(Lasting):
    pass


class AuthorityFault(Fault):
    pass


class ProviderFault(Fault):
    pass


class HandlerFault(Fault):
    pass


class Stopped(Fault, GaveUp):
    pass


FAMILIES: Final[dict[Family, type[Fault]]] = {
    "business": BusinessFault,
    "authority": AuthorityFault,
    "provider": ProviderFault,
    "handler": HandlerFault,
}


def fault(code: str, message: str, *bases: type[Exception]) -> Exception:
    """A code that is not a plain word, as a handler's may be, goes into the message."""
    if not re.fullmatch(r"[A-Za-z][\w.-]{0,99}", code, re.ASCII):
        code, message = "ToolHandlerFailed", f"{code}: {message}"
    kind: type[Exception] = type(code, bases or (Fault,), {})
    return kind(message.rstrip("."))


def guarded(
    call: Callable[[], Any], finish: Callable[[Any], Any], explain: Callable[[BaseException], Exception]
) -> Any:
    """The body of a step around a user's function, sync or async. Its errors are replaced, but keep their lines."""

    async def finish_later(coming: Awaitable[Any]) -> Any:
        try:
            value = await coming
        except BaseException as error:
            # The engine cuts a step short by cancelling its task.
            task = asyncio.current_task()
            if (isinstance(error, asyncio.CancelledError) and task and task.cancelling()) or is_interrupt(error):
                raise
            raise explain(error).with_traceback(error.__traceback__) from None
        return finish(value)

    try:
        value = call()
    except BaseException as error:
        if is_interrupt(error):
            raise
        raise explain(error).with_traceback(error.__traceback__) from None
    return finish_later(value) if inspect.isawaitable(value) else finish(value)

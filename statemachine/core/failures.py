"""Exceptions turned into recorded failures and back, so that the first run sees what a replay will."""

import dis
import linecache
import signal
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Final

from msgspec.structs import replace

from jalon.journal.errors import JalonError
from jalon.journal.format.entries import Cause, Failure
from jalon.statemachine.core.errors import (
    Expired,
    GaveUp,
    OperationFailed,
    Rejected,
    SimulatedCrash,
    StepFailed,
    stored_class_name,
)
from jalon.statemachine.core.text import storable_text

_MAX_FRAMES: Final = 12
# The attribute by which a declared exception leads to the StepFailed that it stands for.
STANDS_FOR: Final = "_jalon_failure"
_FRAMEWORK_PACKAGES: Final = frozenset({"jalon", "asyncio", "concurrent", "threading", "importlib"})


def to_exception(failure: Failure, step: str = "") -> OperationFailed:
    if failure.reason == "rejected":
        return Rejected(failure)
    return Expired(failure) if failure.reason == "expired" else StepFailed(failure, step)


def as_recorded(error: BaseException) -> BaseException:
    """Turn an exception that was rebuilt for a workflow back into the engine's own form. Others stay as they are."""
    failed: StepFailed | None = vars(error).get(STANDS_FOR)
    return failed.with_traceback(error.__traceback__) if failed else error


def capture(error: BaseException, *, step: str = "", note: str = "") -> Failure:
    """Record what a step (named by `step`) or a workflow's own code raised."""
    if isinstance(error, StepFailed) and not step:
        return replace(error.failure, trace=(*user_frames(error), *error.failure.trace)[-_MAX_FRAMES:])
    if isinstance(error, OperationFailed) and not step:
        return error.failure
    return Failure(
        "failed",
        _message(error),
        type=type(error).__name__,
        classes=tuple(stored_class_name(kind) for kind in type(error).__mro__[:-1]),
        step=step,
        note=note,
        trace=user_frames(error),
        final=isinstance(error, GaveUp) and not step,
    )


def cause_of(error: BaseException, path: str) -> Cause | None:
    """The operation of the machine at `path` that `error` goes back to, if any."""
    seen: set[int] = set()
    handled = False
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        if isinstance(failed := as_recorded(link), OperationFailed) and failed.origin and failed.origin[0] == path:
            return replace(failed.origin[1], handled=handled)
        seen.add(id(link))
        handled = handled or (link.__cause__ is None and not _was_raised_on_purpose(link))
        link = link.exceptions[0] if isinstance(link, BaseExceptionGroup) else link.__cause__ or link.__context__
    return None


def _was_raised_on_purpose(error: BaseException) -> bool:
    """By a `raise` statement in the user's code, as when a handler wraps an error, rather than by a bug."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace is None or isinstance(error, JalonError):
        return False
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"


def is_interrupt(error: BaseException) -> bool:
    """Whether it came from outside the code that it passed through, and so says nothing of how that code went."""
    if isinstance(error, Exception):
        return False
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, GeneratorExit):
        # A coroutine that is being closed gets it at its own `await`.
        return len(frames) <= 1
    handlers = (getattr(handler, "func", handler) for handler in map(signal.getsignal, signal.valid_signals()))
    if isinstance(error, SimulatedCrash) or any(getattr(handler, "__code__", None) in frames for handler in handlers):
        return True
    if isinstance(error, KeyboardInterrupt) and not _was_raised_on_purpose(error):
        return True
    return isinstance(error.__context__, KeyboardInterrupt) and is_interrupt(error.__context__)


def _message(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return storable_text("; ".join(f"{type(e).__name__}: {_message(e)}" for e in error.exceptions))
    try:
        return storable_text(str(error))
    except Exception:
        return "(its __str__ failed)"


def describe_line(file: str, line: int, function: str) -> str:
    return storable_text(f"{file}:{line} in {function}\n{linecache.getline(file, line).strip()}", 600)


def is_framework_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).split(".")[0] in _FRAMEWORK_PACKAGES


def user_frames(error: BaseException) -> tuple[str, ...]:
    return user_lines(traceback.walk_tb(error.__traceback__))


def user_lines(stack: Iterable[tuple[FrameType, int]]) -> tuple[str, ...]:
    """The user's own lines in a stack; those of libraries only when there are no others."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    frames = [
        (frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in stack if not is_framework_frame(frame)
    ]
    own = [frame for frame in frames if not frame[0].startswith(libraries)]
    return tuple(describe_line(*frame) for frame in (own or frames)[-_MAX_FRAMES:])

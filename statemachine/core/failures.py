"""Exceptions turned into recorded failures and back, so that the first run sees what a replay will."""

import builtins
import dis
import linecache
import signal
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from types import FrameType
from typing import Final

from msgspec.structs import replace

from jalon.journal.entries import Cause, Failure, Reason
from jalon.journal.errors import JalonError
from jalon.statemachine.core.clock import to_datetime
from jalon.statemachine.core.errors import GaveUp, SimulatedCrash

_MAX_MESSAGE_CHARACTERS: Final = 4000
_MAX_FRAMES: Final = 12
_PLUMBING: Final = frozenset({"jalon", "asyncio", "concurrent", "threading", "importlib"})


class OperationFailed(JalonError):
    """A durable call ended without a value."""

    _reason: Reason = "failed"

    def __init__(self, failure: Failure | str = "") -> None:
        self.failure = Failure(self._reason, failure) if isinstance(failure, str) else failure
        # The path of the machine that it was raised in, and the operation that raised it there.
        self.origin: tuple[str, Cause] | None = None
        super().__init__(self.failure.message)


class StepFailed(OperationFailed):
    """A step or child workflow failed. `step` names the call that was awaited."""

    def __init__(self, failure: Failure | str = "", step: str = "") -> None:
        super().__init__(failure)
        self.step = step or self.failure.step
        self.type = self.failure.type
        self.message = self.failure.message

    def __str__(self) -> str:
        return replace(self.failure, step=self.step, trace=()).describe()

    def matches(self, cls: builtins.type[BaseException] | tuple[builtins.type[BaseException], ...]) -> bool:
        """Whether what was first raised was an instance of `cls`."""
        kinds = cls if isinstance(cls, tuple) else (cls,)
        return any(_class_name(kind) in self.failure.classes for kind in kinds)


class Rejected(OperationFailed):
    """A person denied the approval."""

    _reason = "rejected"

    @property
    def by(self) -> str:
        return self.failure.by

    @property
    def at(self) -> datetime:
        return to_datetime(self.failure.at)

    @property
    def comment(self) -> str | None:
        return self.failure.comment


class Expired(OperationFailed):
    """The time-out passed before the answer or the signal came."""

    _reason = "expired"


def to_exception(failure: Failure, step: str = "") -> OperationFailed:
    if failure.reason == "rejected":
        return Rejected(failure)
    return Expired(failure) if failure.reason == "expired" else StepFailed(failure, step)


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
        classes=tuple(_class_name(kind) for kind in type(error).__mro__[:-1]),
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
        if isinstance(link, OperationFailed) and link.origin and link.origin[0] == path:
            return replace(link.origin[1], handled=handled)
        seen.add(id(link))
        handled = handled or (link.__cause__ is None and not _was_raised_on_purpose(link))
        link = link.__cause__ or link.__context__
    return None


def _was_raised_on_purpose(error: BaseException) -> bool:
    """By a `raise` statement in the user's code, as when a handler wraps an error, rather than by a slip."""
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


def storable_text(text: str, limit: int = _MAX_MESSAGE_CHARACTERS) -> str:
    cut = text if len(text) <= limit else f"{text[:limit]}… ({len(text):,} characters)"
    return cut.encode(errors="backslashreplace").decode()


def _message(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return storable_text("; ".join(f"{type(e).__name__}: {_message(e)}" for e in error.exceptions))
    try:
        return storable_text(str(error))
    except Exception:
        return "(its __str__ failed)"


def _class_name(kind: type) -> str:
    """A name that survives a move within its package, and a script's being imported by the CLI."""
    module = kind.__module__
    if module == "__main__":
        main = sys.modules[module]
        module = main.__spec__.name if main.__spec__ else Path(getattr(main, "__file__", module)).stem
    return f"{module.split('.')[0].split('@')[0]}:{kind.__qualname__}"


def describe_line(file: str, line: int, function: str) -> str:
    return storable_text(f"{file}:{line} in {function}\n{linecache.getline(file, line).strip()}", 600)


def is_plumbing(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).split(".")[0] in _PLUMBING


def user_frames(error: BaseException) -> tuple[str, ...]:
    return user_lines(traceback.walk_tb(error.__traceback__))


def user_lines(stack: Iterable[tuple[FrameType, int]]) -> tuple[str, ...]:
    """The user's own lines in a stack; those of libraries only when there are no others."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    frames = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in stack if not is_plumbing(frame)]
    own = [frame for frame in frames if not frame[0].startswith(libraries)]
    return tuple(describe_line(*frame) for frame in (own or frames)[-_MAX_FRAMES:])

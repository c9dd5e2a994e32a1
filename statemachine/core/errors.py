"""What the engine raises, to its caller and into workflows, and what steps raise to it."""

import builtins
import sys
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from jalon.common.times import to_datetime
from jalon.journal.errors import JalonError
from jalon.journal.format.entries import Cause, Failure, Reason


class InvalidInput(JalonError, ValueError):
    """An argument or an option is invalid, and nothing was recorded for it. A `JalonError` and a `ValueError`."""


class UnknownRun(InvalidInput):
    """No run has this id. A subclass of `InvalidInput`."""


class NotServed(InvalidInput):
    """The run is left to the engines that serve its workflow, and this one doesn't."""


class Refused(JalonError):
    """The run's state forbids the action, and the run is unchanged. A `JalonError`."""


class RunOwned(Refused):
    """Another process is running the run."""


class NotApplied(Exception):
    """Raise this in a step or its `reconcile` if the effect certainly didn't happen, so it may be tried again."""


class OutcomeUnknown(Exception):
    """Raise this in a step or its `reconcile` if the effect may have happened, and a person must find out."""


class GaveUp(Exception):
    """Raised by a front end whose program ends the run on purpose: no resume retries it."""


class Cancelled(BaseException):
    """Raised once in each unfinished workflow and branch of a cancelled run, which can then run clean-up steps.

    It is a `BaseException`, so `except Exception` doesn't catch it.
    """


class SimulatedCrash(BaseException):
    """For tests. Raised in a step, it makes the engine give up the run with nothing more recorded."""


class Unwind(BaseException):
    """Takes a workflow off the stack, to be replayed later. No durable call runs while it passes."""


class OperationFailed(JalonError):
    """A durable call ended without a value."""

    _reason: Reason = "failed"

    def __init__(self, failure: Failure | str = "") -> None:
        self.failure = Failure(self._reason, failure) if isinstance(failure, str) else failure
        # The path of the machine that it was raised in, and the operation that raised it there.
        self.origin: tuple[str, Cause] | None = None
        super().__init__(self.failure.message)


class StepFailed(OperationFailed):
    """Raised in a workflow when a step or a child workflow has failed. A `JalonError`.

    Attributes:
        step (str): The name of the step or child workflow that was awaited.
        type (str): The original exception's class name, or a code such as `"StepBudgetExceeded"`.
        message (str): The original exception's message.
    """

    def __init__(self, failure: Failure | str = "", step: str = "") -> None:
        super().__init__(failure)
        self.step = step or self.failure.step
        self.type = self.failure.type
        self.message = self.failure.message

    def __str__(self) -> str:
        return replace(self.failure, step=self.step, trace=()).describe()

    def matches(self, cls: builtins.type[BaseException] | tuple[builtins.type[BaseException], ...]) -> bool:
        """Return whether the original exception was an instance of `cls`, which may be a tuple of classes."""
        kinds = cls if isinstance(cls, tuple) else (cls,)
        return any(stored_class_name(kind) in self.failure.classes for kind in kinds)


class Rejected(OperationFailed):
    """Raised by `jalon.approve` when a person denies the request. A `JalonError`."""

    _reason = "rejected"

    @property
    def by(self) -> str:
        """Who denied the request."""
        return self.failure.by

    @property
    def at(self) -> datetime:
        """When the request was denied."""
        return to_datetime(self.failure.at)

    @property
    def comment(self) -> str | None:
        """The comment that came with the denial, if any."""
        return self.failure.comment


class Expired(OperationFailed):
    """Raised in a workflow when a time-out passes before the answer or the signal arrives. A `JalonError`."""

    _reason = "expired"


def stored_class_name(kind: type) -> str:
    """A name that survives a move within its package, and a script's being imported by the CLI."""
    module = kind.__module__
    if module == "__main__":
        main = sys.modules[module]
        module = main.__spec__.name if main.__spec__ else Path(getattr(main, "__file__", module)).stem
    return f"{module.split('.')[0].split('@')[0]}:{kind.__qualname__}"

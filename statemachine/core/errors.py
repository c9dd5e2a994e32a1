"""What the engine raises, to its caller and into workflows, and what steps raise to it."""

from jalon.journal.errors import JalonError


class InvalidInput(JalonError, ValueError):
    """A target, an argument or an option doesn't fit. Nothing was recorded for it."""


class UnknownRun(InvalidInput):
    """No run has this id."""


class Refused(JalonError):
    """The run's state doesn't allow this. The run is untouched."""


class RunOwned(Refused):
    """Another process is running the run."""


class NotApplied(Exception):
    """Raised by a step or its `reconcile`: the effect certainly did not happen, so it may be tried again."""


class OutcomeUnknown(Exception):
    """Raised by a step or its `reconcile`: the effect may have happened, and a person must find out."""


class GaveUp(Exception):
    """Raised by a front end whose program ends the run on purpose: no resume lifts it."""


class Cancelled(BaseException):
    """The run was cancelled. Raised once in each machine, which may then run clean-up steps."""


class SimulatedCrash(BaseException):
    """For tests. Raised in a step, it ends the engine's hold on the run with nothing more recorded."""


class Unwind(BaseException):
    """Takes a workflow off the stack, to be replayed later. No durable call runs while it passes."""

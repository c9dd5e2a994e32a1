"""Tells the standard `logging` of failed attempts, doubts and failed runs, with the live exception if there is one."""

import logging
from typing import Final

from jalon.journal.format.entries import AttemptFailed, Failure, RequestOpened
from jalon.statemachine.core.errors import OperationFailed

_log: Final = logging.getLogger("jalon")
# With no handler anywhere, Python prints to stderr. A service should, but a script or a command shows its run's error
# itself. Tools that patch `logging`, as Sentry does, still see what goes here.
_unprinted: Final = logging.getLogger("jalon.unprinted")
_unprinted.addHandler(logging.NullHandler())

_LEVELS: Final = {
    "stopped": 0,
    "cancelled": 0,
    "interrupted": 0,
    "rejected": logging.WARNING,
    "expired": logging.WARNING,
}


def choose_logger(*, is_service: bool) -> logging.Logger:
    return _log if is_service or _log.hasHandlers() else _unprinted


class FailureLog:
    """One run's. Each record has the attributes `run_id`, `workflow` and `step`."""

    def __init__(self, run_id: str, workflow: str, log: logging.Logger) -> None:
        self._run_id = run_id
        self._workflow = workflow
        self._log = log
        # The latest exception of each step and type, so that a run which it ends is logged with its traceback.
        self._raised: dict[tuple[str, str], BaseException] = {}

    def remember(self, failure: Failure, error: BaseException) -> None:
        key = failure.step, failure.type
        if not (isinstance(error, OperationFailed) and key in self._raised):
            self._raised[key] = error

    def attempt_failed(self, failed: AttemptFailed, attempt: int, error: BaseException | None) -> None:
        failure, then = failed.failure, "" if failed.retry_at is None else ", and will be retried"
        if error:
            self.remember(failure, error)
        message = "Attempt %d of %s failed in run %s%s: %s: %s"
        values = attempt, failure.step, self._run_id, then, failure.type, failure.message
        # A declared exception is one of the step's usual answers.
        self._write(logging.INFO if failure.fields else logging.WARNING, message, values, error, failure.step)

    def doubt_opened(self, doubt: RequestOpened, step: str, why: str, error: BaseException | None) -> None:
        message = "Run %s waits for someone to say whether %s took effect (%s): %s"
        self._write(logging.ERROR, message, (self._run_id, step, doubt.id, why), error, step)

    def run_failed(self, failure: Failure) -> None:
        if level := _LEVELS.get(failure.reason, logging.ERROR):
            values = self._run_id, self._workflow, failure.reason, failure.describe()
            error = self._raised.get((failure.step, failure.type))
            self._write(level, "Run %s of %s ended in error (%s): %s", values, error, failure.step)

    def _write(
        self, level: int, message: str, values: tuple[object, ...], error: BaseException | None, step: str
    ) -> None:
        about = {"run_id": self._run_id, "workflow": self._workflow, "step": step or None}
        self._log.log(level, message, *values, exc_info=error, extra=about)

"""What a run says about itself: its log, its status and its logger. None of them takes a position."""

import logging
from collections import Counter
from typing import Any, Final

import msgspec
from msgspec import Raw

from jalon.journal.format import entries as e
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.runtime.context import RUNNING, Done, StepContext, as_json, check_size, current_scope
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.text import storable_text

_STATUS_LIMIT: Final = "The run's status", 4 * 2**10, "Keep it short, and emit or log the details."
_MAX_LOG_CHARACTERS: Final = 65536
_fields = msgspec.json.Decoder(dict[str, Raw] | None).decode


def log(message: object) -> Done:
    """Record a line for `jalon logs`, from a workflow or a step. A replay doesn't repeat it.

    You don't need to await this. Adding or removing it never makes a paused run diverge.
    """
    running = RUNNING.get()
    redact = running.redact if isinstance(running, StepContext) else str
    text = storable_text(redact(str(message)), _MAX_LOG_CHARACTERS)
    if isinstance(running, StepContext):
        running.on_loop(lambda: _log_from_step(running, text))
    elif running is None:
        logging.getLogger("jalon").info("%s", text)
    elif not running.unwinding and not running.is_halted:
        place = f"{running.position} {text}"
        running.logged = running.logged or Counter()
        running.logged[place] += 1
        if running.logged[place] > running.record.logged.get(place, 0):
            running.execution.append(e.MessageLogged(running.path, running.position, text))
    return Done()


def _log_from_step(step: StepContext, text: str) -> None:
    if not step.scope.closed:
        step.scope.log_from_step(step.position, text)


def status(**fields: Any) -> Done:
    """Merge JSON fields into `run.status`, from a workflow or a step. The whole status can hold 4 KiB.

    You don't need to await this. Adding or removing it never makes a paused run diverge.
    """
    running = RUNNING.get()
    if isinstance(running, StepContext):
        # The step may change the values once this has returned, so they are encoded now.
        given = _encode(fields)
        _check_merged(running.scope, given)
        running.on_loop(lambda: None if running.is_over else _set_status(running.scope, given))
    elif running and not running.is_replaying:
        try:
            _check_merged(running, given := _encode(fields))
        except InvalidInput as error:
            # A replay skips this call, so the code must not be able to catch the error and take another way.
            raise running.refuse(str(error)) from None
        _set_status(running, given)
    return Done()


def _encode(fields: dict[str, Any]) -> bytes:
    return as_json(fields, *_STATUS_LIMIT)


def _merged(scope: Scope, given: bytes) -> Raw:
    return Raw(msgspec.json.encode((_fields(scope.history.status) or {}) | (_fields(given) or {})))


def _check_merged(scope: Scope, given: bytes) -> None:
    check_size(len(_merged(scope, given)), *_STATUS_LIMIT)


def _set_status(scope: Scope, given: bytes) -> None:
    if (merged := _merged(scope, given)) != scope.history.status:
        scope.execution.append(e.StatusSet(scope.path, merged))


def _add_run(record: logging.LogRecord) -> bool:
    running = RUNNING.get()
    if isinstance(running, Scope) and running.is_replaying:
        return False
    record.run_id = run_id = running and current_scope().execution.id
    # The id goes among the arguments where it can, since error trackers group records by their message's template.
    if run_id and isinstance(record.msg, str) and isinstance(record.args, tuple):
        record.msg = "[%s] " + (record.msg if record.args else record.msg.replace("%", "%%"))
        record.args = (run_id, *record.args)
    elif run_id and isinstance(record.msg, str):
        record.msg = f"[{run_id.replace('%', '%%')}] {record.msg}"
    return True


logger: Final = logging.getLogger("jalon.workflow")
"""A standard logger, named `jalon.workflow`, for your own messages in workflows and steps.

It is silent during a replay. It adds the run's id to each message, and to the log record as `run_id`.
"""
logger.addFilter(_add_run)

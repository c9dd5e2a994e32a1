"""Compares how a scope's code ends with its recorded outcome, when the code is being verified against the history."""

from typing import Final

from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.values.codec import Codec
from jalon.statemachine.core.errors import Unwind
from jalon.statemachine.core.failures import capture
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.records import MachineRecord
from jalon.statemachine.core.text import excerpt, excerpts_apart

# These end a machine wherever its code has got to.
_FROM_OUTSIDE: Final = ("budget", "timeout", "cancelled")


def verify_ending(scope: Scope, ending: object, result: Codec | None) -> object:
    """Diverge if the ending is not the recorded one. A scope with no recorded outcome unwinds."""
    record = scope.record
    if not record.has_outcome or scope.stop_level:
        raise Unwind
    if scope.unwinding:
        ending = Unwind()
    if not (record.failure and record.failure.reason in _FROM_OUTSIDE):
        overrun = _outcome(record), scope.overrun or "does not get that far"
        if sides := overrun if scope.unwinding else _compare(record, ending, result):
            raise scope.diverge_from(
                f"At {record.path} the journal has {sides[0]} of {record.name}, but the code now {sides[1]}"
            )
    return ending


def _outcome(record: MachineRecord) -> str:
    if record.failure:
        return f"the failure ({record.failure.describe()})"
    return "the end" if record.result == e.NULL else f"the result {excerpt(record.result)}"


def _compare(record: MachineRecord, ending: object, result: Codec | None) -> tuple[str, str] | None:
    """The recorded ending and the code's, if they differ. An error's wording may hold an address, and is let be."""
    data = notes = e.NULL
    if result and not isinstance(ending, BaseException):
        try:
            data, notes, _ = result.record(ending)
        except Unstorable as error:
            ending = error
    if isinstance(ending, BaseException):
        now, was = capture(ending), record.failure
        is_same = was is not None and (was.reason, was.type, was.step) == (now.reason, now.type, now.step)
        return None if is_same else (_outcome(record), f"raises {now.describe()}")
    if record.failure:
        return _outcome(record), f"returns {excerpt(data)}" if result else "returns"
    if result and not result.is_same((record.result, record.notes), (data, notes)):
        recorded, returned = excerpts_apart(record.result, data)
        return f"the result {recorded}", f"returns {returned}"
    return None

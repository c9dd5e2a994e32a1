"""Decisions that come up at every turn and nearly always go one way. Only the other way takes an entry."""

from collections.abc import Callable
from typing import Final

from jalon.journal.format.entries import ValueRecorded
from jalon.journal.values.codec import Codec
from jalon.statemachine.core.frontend import is_replay, next_recorded, records, remember

_TEXT: Final = Codec(str)


def comes_next(is_it: Callable[[records.Operation], bool], is_due: Callable[[], object]) -> bool:
    """Whether an operation belongs at this position: as the journal has it, or else as things are now."""
    if (recorded := next_recorded()) is not None:
        return is_it(recorded)
    return not is_replay() and bool(is_due())


def is_value(name: str) -> Callable[[records.Operation], bool]:
    return lambda recorded: isinstance(recorded, ValueRecorded) and recorded.name == name


def is_step(name: str) -> Callable[[records.Operation], bool]:
    return lambda recorded: isinstance(recorded, records.StepRecord) and recorded.intent.name == name


async def occasion(name: str, why: Callable[[], str | None]) -> str | None:
    """Record and give the reason, if there is one. A replay finds it at the same turn, whatever `why` says by then."""
    if not comes_next(is_value(name), why):
        return None
    return await remember(name, _TEXT, str(why()), note=name)

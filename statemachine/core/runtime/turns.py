"""The turns of a conversation that a step records. A long text that a step's result already has is not stored again."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Final

import msgspec
from msgspec import Raw
from msgspec.structs import asdict, replace

from jalon.common.messages import Message
from jalon.journal.format.entries import Excerpt, TurnRecorded
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.state.history import History
from jalon.statemachine.core.state.records import StepRecord

_SHORTEST_SHARED: Final = 200
# A tool's result reaches the model at its next call, so only the latest machines are searched.
_MACHINES_SEARCHED: Final = 32
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Turn(msgspec.Struct):
    agent: str
    conversation: str
    messages: list[Message]
    model: str
    provider: str
    input_tokens: _Count
    output_tokens: _Count
    cache_read_tokens: _Count
    cache_write_tokens: _Count


def read_turn(step: str, given: Mapping[str, Any]) -> Turn:
    """Check and copy it."""
    try:
        return msgspec.json.decode(msgspec.json.encode(given), type=Turn)
    except (msgspec.ValidationError, TypeError, UnicodeError) as error:
        raise InvalidInput(f"The turn that {step} records doesn't fit: {error}.") from None


def to_entry(turn: Turn, history: History, path: str, position: int, result: Raw) -> TurnRecorded:
    """`result` is about to be recorded for the step at that place."""
    messages, excerpts = list(turn.messages), {}
    for at, message in enumerate(messages):
        results = itertools.chain([(path, position, bytes(result))], _latest_results(history))
        if len(message.text) >= _SHORTEST_SHARED and (excerpt := _find(message.text, results)):
            messages[at], excerpts[at] = replace(message, text=""), excerpt
    fields: dict[str, Any] = asdict(turn) | {"messages": Raw(msgspec.json.encode(messages))}
    return TurnRecorded(path, position, **fields, excerpts=excerpts)


def _latest_results(history: History) -> Iterator[tuple[str, int, bytes]]:
    for machine in itertools.islice(reversed(history.machines.values()), _MACHINES_SEARCHED):
        if isinstance(step := machine.operations.get(machine.last_position), StepRecord) and step.status == "done":
            yield machine.path, machine.last_position, bytes(step.result)


def _find(text: str, results: Iterator[tuple[str, int, bytes]]) -> Excerpt | None:
    forms = {True: msgspec.json.encode(text), False: text.encode()}
    for (path, position, result), (is_quoted, form) in ((it, form) for it in results for form in forms.items()):
        if (start := result.find(form)) >= 0:
            return Excerpt(path, position, start, start + len(form), is_quoted)
    return None


def read_messages(turn: TurnRecorded, steps: Sequence[StepRecord]) -> list[Message]:
    """`steps` has the step that each of the turn's excerpts is from."""
    messages = msgspec.json.decode(turn.messages, type=list[Message])
    for (at, excerpt), step in zip(turn.excerpts.items(), steps, strict=True):
        # The step has no result if the run is read as it stood just before that was recorded.
        if step.status == "done":
            data = bytes(step.result)[excerpt.start : excerpt.end]
            messages[at] = replace(messages[at], text=msgspec.json.decode(data) if excerpt.is_quoted else data.decode())
    return messages

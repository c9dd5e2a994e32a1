"""Agents' conversations, rebuilt from a run's history with none of its code."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from jalon.journal.codec import JSON
from jalon.journal.entries import ValueRecorded
from jalon.providers.models.messages import Message, Reply, ToolCall, Usage
from jalon.statemachine.agents.conversation import MODEL_CALLS
from jalon.statemachine.agents.dispatch import MESSAGE
from jalon.statemachine.agents.tools import TOOL_CALLS, as_text
from jalon.statemachine.core.history import History
from jalon.statemachine.core.records import GroupRecord, MachineRecord, Operation, StepRecord, walk


class Transcript(NamedTuple):
    agent: str
    path: str
    messages: list[Message]
    usage: Usage


def transcripts(history: History) -> Iterator[Transcript]:
    """One for each launch of an agent, parents first."""
    for machine in walk(history.root):
        if isinstance(machine, MachineRecord) and not machine.errand_of and (found := _transcript(machine)).messages:
            yield found


def _transcript(machine: MachineRecord) -> Transcript:
    messages: list[Message] = []
    usages: list[Usage] = []
    unanswered: deque[ToolCall] = deque()
    for operation in machine.operations.values():
        if _is_result(operation, MODEL_CALLS):
            assert isinstance(operation, StepRecord)
            reply = msgspec.json.decode(operation.result, type=Reply)
            messages.append(reply.message)
            usages.append(reply.usage)
            unanswered = deque(reply.tool_calls)
        elif isinstance(operation, GroupRecord) and unanswered:
            for index, errand in sorted(operation.branches.items()):
                messages += (m for done in errand.operations.values() if (m := _message(done, unanswered[index])))
        elif message := _message(operation, unanswered[0] if unanswered else None):
            messages.append(message)
    usage = Usage(sum(each.input_tokens for each in usages), sum(each.output_tokens for each in usages))
    return Transcript(machine.name, machine.path, messages, usage)


def _is_result(operation: Operation, limit: str) -> bool:
    return isinstance(operation, StepRecord) and operation.status == "done" and operation.intent.counts_toward == limit


def _message(operation: Operation, answers: ToolCall | None) -> Message | None:
    if isinstance(operation, ValueRecorded) and operation.name == MESSAGE:
        return msgspec.json.decode(operation.value, type=Message)
    if answers and isinstance(operation, StepRecord) and _is_result(operation, TOOL_CALLS):
        return Message("tool", as_text(JSON.load(operation.result)), tool_call_id=answers.id)
    return None

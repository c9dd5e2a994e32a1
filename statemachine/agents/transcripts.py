"""Agents' conversations, rebuilt from a run's history with none of its code."""

from collections import deque
from typing import NamedTuple

import msgspec

from jalon.journal.codec import JSON
from jalon.journal.entries import Entry, ValueRecorded
from jalon.providers.models.messages import Message, Reply, ToolCall, Usage
from jalon.statemachine.agents.conversation import MODEL_CALLS
from jalon.statemachine.agents.dispatch import MESSAGE
from jalon.statemachine.agents.tools import TOOL_CALLS, as_text
from jalon.statemachine.core.history import History
from jalon.statemachine.core.records import GroupRecord, MachineRecord, Operation, StepRecord


class Transcript(NamedTuple):
    agent: str
    path: str
    messages: list[Message]
    usage: Usage


class Scribe:
    """Is told each entry once the history has it, since a history lets go of machines that have ended."""

    def __init__(self) -> None:
        self._agents: dict[str, MachineRecord] = {}

    def note(self, entry: Entry, history: History) -> None:
        if isinstance(entry, ValueRecorded) and entry.name == MESSAGE:
            machine = history.machines[entry.path]
            if not machine.errand_of:
                self._agents[entry.path] = machine

    def transcripts(self) -> list[Transcript]:
        """One for each launch of an agent, in the order of their starts."""
        return [_transcript(machine) for machine in self._agents.values()]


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

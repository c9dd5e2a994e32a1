"""Agents' conversations, rebuilt from a run's history with none of its code."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from jalon.journal.format.entries import Entry, TurnRecorded, ValueRecorded
from jalon.journal.values.codec import JSON
from jalon.providers.models.messages import Message, Reply, ToolCall, Usage
from jalon.statemachine.agents.dispatch import MESSAGE
from jalon.statemachine.agents.speaking import MODEL_CALLS, OWN_VOICE
from jalon.statemachine.agents.tools import TOOL_CALLS, as_text
from jalon.statemachine.core.frontend import History, read_messages, records


class Transcript(NamedTuple):
    """`part` counts from 1: after a hand-over, the next part goes on at the same path."""

    agent: str
    path: str
    messages: list[Message]
    usage: Usage
    part: int


class Scribe:
    """Is told each entry once the history has it, since a history lets go of machines that have ended."""

    def __init__(self) -> None:
        self._agents: dict[str, records.MachineRecord] = {}
        # For agents of other frameworks, by the machine to show it under, the conversation and the agent: each turn,
        # with the steps that its excerpts are from.
        self._turns: dict[tuple[str, str, str], list[tuple[TurnRecorded, list[Any]]]] = {}

    def note(self, entry: Entry, history: History) -> None:
        if isinstance(entry, ValueRecorded) and entry.name == MESSAGE:
            machine = history.machines[entry.path]
            if not machine.inline_in:
                self._agents[entry.path] = machine
        elif isinstance(entry, TurnRecorded):
            path = entry.path
            while history.machines[path].inline_in:
                path = path.rpartition("/")[0] or "/"
            steps = [history.machines[it.path].operations[it.position] for it in entry.excerpts.values()]
            self._turns.setdefault((path, entry.conversation, entry.agent), []).append((entry, steps))

    def transcripts(self) -> list[Transcript]:
        """One for each conversation, in the order in which their agents started."""
        found = [transcript for machine in self._agents.values() for transcript in _transcripts(machine)]
        parts = Counter(each.path for each in found)
        for (path, _, agent), turns in self._turns.items():
            parts[path] += 1
            messages = [message for turn, steps in turns for message in read_messages(turn, steps)]
            usage = Usage(sum(it.input_tokens for it, _ in turns), sum(it.output_tokens for it, _ in turns))
            found.append(Transcript(agent, path, messages, usage, parts[path]))
        return found


def _transcripts(machine: records.MachineRecord) -> Iterator[Transcript]:
    parts: list[list[records.Operation]] = []
    for operation in machine.operations.values():
        if (message := _message(operation, None)) and message.role == "system":
            parts.append([])
        if parts:
            parts[-1].append(operation)
    for number, operations in enumerate(parts, 1):
        yield Transcript(machine.name, machine.path, *_read(operations), number)


def _read(operations: list[records.Operation]) -> tuple[list[Message], Usage]:
    messages: list[Message] = []
    usages: list[Usage] = []
    unanswered: deque[ToolCall] = deque()
    for operation in operations:
        if isinstance(operation, records.StepRecord) and _is_result(operation, MODEL_CALLS):
            reply = msgspec.json.decode(operation.result, type=Reply)
            usages.append(reply.usage)
            if operation.intent.name == OWN_VOICE:
                messages.append(reply.message)
                unanswered = deque(reply.tool_calls)
        elif isinstance(operation, records.GroupRecord) and unanswered:
            for index, branch in sorted(operation.branches.items()):
                messages += (m for done in branch.operations.values() if (m := _message(done, unanswered[index])))
        elif message := _message(operation, unanswered[0] if unanswered else None):
            messages.append(message)
    return messages, sum(usages, Usage())


def _is_result(step: records.StepRecord, limit: str) -> bool:
    return step.status == "done" and step.intent.counts_toward == limit


def _message(operation: records.Operation, answers: ToolCall | None) -> Message | None:
    if isinstance(operation, ValueRecorded) and operation.name == MESSAGE:
        return msgspec.json.decode(operation.value, type=Message)
    if answers and isinstance(operation, records.StepRecord) and _is_result(operation, TOOL_CALLS):
        return Message("tool", as_text(JSON.load(operation.result)), tool_call_id=answers.id)
    return None

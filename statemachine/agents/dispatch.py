"""The tool calls of one reply: each is ruled on, approved if need be, and run in its turn."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

from jalon.journal.values.codec import JSON, Codec
from jalon.providers.models.errors import AccessDenied, InvalidEndpoint, Retryable
from jalon.providers.models.messages import Message, ToolCall
from jalon.specs.intervals import read_interval
from jalon.specs.text import InvalidFile
from jalon.statemachine import models
from jalon.statemachine.agents.authority import Authority
from jalon.statemachine.agents.notices import Notices
from jalon.statemachine.agents.planning import Planned, plan_change
from jalon.statemachine.agents.role import Role
from jalon.statemachine.agents.seen_files import FILE_WRITERS, SeenFiles
from jalon.statemachine.agents.tools import Tools, as_text, checked, is_failure
from jalon.statemachine.core import frontend
from jalon.statemachine.core.frontend import NOT_AUTHORIZED, Call, Rejected, StepFailed, approve, ask

MESSAGE: Final = "message"
_MESSAGE: Final = Codec(Message)
_LONGEST_SLEEP_SECONDS: Final = 366 * 86400
_YES_OR_NO: Final = Codec(bool)
# Faults of this process's set-up. They fail the run, so that a resume finds each sub-agent where it stood.
_NOT_THE_SUB_AGENTS_FAULT: Final = (InvalidEndpoint, InvalidFile)


class Pause(NamedTuple):
    seconds: float
    report: str


def say(message: Message) -> Call[Message]:
    """Record a message that is no step's result, so that the journal holds the whole conversation."""
    return frontend.remember(MESSAGE, _MESSAGE, message)


def answer_call(call: ToolCall, text: str) -> Call[Message]:
    return say(Message("tool", text, tool_call_id=call.id))


class ToolDispatcher:
    """`pause` is set once a loop's agent has asked for its next round."""

    def __init__(
        self, role: Role, delegate: Callable[[Role, str], Call[str]], notices: Notices, seen: SeenFiles, model: str
    ) -> None:
        self._role = role
        self._delegate = delegate
        self._notices = notices
        self._seen = seen
        self._model = model
        self.pause: Pause | None = None
        self._authority = Authority(role)
        self._tools = Tools(role, self._authority)

    async def answer(self, calls: Sequence[ToolCall]) -> list[Message]:
        """Every approval opens at once. A write waits for the calls before it, and the others for earlier writes."""
        self._seen.begin_reply()
        if len(calls) == 1:
            return [await self._answer(calls[0], [])]
        branches = []
        last_write: list[frontend.Latch] = []
        reads: list[frontend.Latch] = []
        files = [self._seen.file_of(call) if call.name in FILE_WRITERS else None for call in calls]
        for index, call in enumerate(calls):
            done, after = frontend.Latch(), [] if call.name == "RequestIntervention" else last_write
            if self._role.effect_of(call.name) != "none":
                after, last_write, reads = [*last_write, *reads], [done], []
            elif call.name not in ("Agent", "RequestIntervention"):
                reads.append(done)
            follows_same_file = files[index] is not None and files[index] in files[:index]
            branches.append((call.name, functools.partial(self._answer_in_turn, call, after, done, follows_same_file)))
        return await frontend.inline_branches(branches)

    async def _answer_in_turn(
        self, call: ToolCall, after: list[frontend.Latch], done: frontend.Latch, follows_same_file: bool
    ) -> Message:
        message = await self._answer(call, after, follows_same_file)
        # A refused write still holds its place, or the next would pass the one before.
        await _wait_for(after)
        done.open()
        return message

    async def _plan_to_show(
        self, call: ToolCall, after: list[frontend.Latch], follows_same_file: bool
    ) -> Planned | None:
        """A change that stands on an earlier call's can be worked out only once that call has run."""
        if follows_same_file and not isinstance(frontend.next_recorded(), frontend.records.RequestRecord):
            await _wait_for(after)
        planned = await plan_change(call, self._authority, self._seen)
        if planned and planned.failure and after and not follows_same_file:
            await _wait_for(after)
            return await plan_change(call, self._authority, self._seen)
        return planned

    def _subject(self, call: ToolCall, why: str, planned: Planned | None) -> dict[str, Any]:
        shown: dict[str, Any] = {"agent": self._role.agent.name, "tool": call.name, "input": call.arguments, "why": why}
        if isinstance(recorded := frontend.next_recorded(), frontend.records.RequestRecord):
            # Format 1 shows no folder, and a worker may have the project in another.
            was = JSON.load(recorded.opened.subject)
            shown |= {"folder": was["folder"]} if "folder" in was else {}
        else:
            shown["folder"] = self._role.setup.project.working_directory
        if planned and planned.plan:
            shown |= {"diff": planned.plan.diff, "fileDigest": planned.plan.before or None}
            shown |= {"occurrences": planned.plan.occurrences} if planned.plan.occurrences > 1 else {}
        elif planned:
            shown["problem"] = planned.failure
        return shown

    async def _answer(self, call: ToolCall, after: list[frontend.Latch], follows_same_file: bool = False) -> Message:
        ruling, planned = await self._authority.ruling(call), None
        if ruling.decision in ("deny", "invalid"):
            return await answer_call(call, ruling.as_refusal(call.name))
        if is_approved := ruling.decision == "ask":
            planned = await self._plan_to_show(call, after, follows_same_file)
            if planned and planned.failure and not planned.is_unread:
                return await answer_call(call, planned.failure)
            try:
                await approve(self._subject(call, ruling.why, planned))
            except Rejected as denial:
                comment = f" They said: {denial.comment}" if denial.comment else ""
                return await answer_call(call, f"Permission denied: a person refused this {call.name} call.{comment}")
        await _wait_for(after)
        if call.name == "NextRound":
            return await answer_call(call, self._end_round(call))
        if call.name not in ("Agent", "RequestIntervention"):
            return await self._use_tool(call, planned, is_approved=is_approved)
        # These two have no intent for the core to check, so the rules are read once more after any wait.
        if (is_approved or after) and (again := await self._authority.ruling(call)).decision == "deny":
            return await answer_call(call, again.as_refusal(call.name))
        return await answer_call(call, await (self._launch(call) if call.name == "Agent" else _ask_a_person(call)))

    def _end_round(self, call: ToolCall) -> str:
        given = checked("NextRound", call.arguments)
        seconds = read_interval(given.after)
        if seconds is None or not 1 <= seconds <= _LONGEST_SLEEP_SECONDS:
            return f"Error: {given.after!r} is not a time from 1 second to 1 year. Write it like 30s, 5m or 2h."
        self.pause = Pause(seconds, given.report.strip() or "I have nothing to report.")
        return f"The next round starts in {given.after}."

    async def _use_tool(self, call: ToolCall, planned: Planned | None, *, is_approved: bool) -> Message:
        planned = planned or await plan_change(call, self._authority, self._seen)
        if planned and planned.failure:
            return await answer_call(call, planned.failure)
        change, read = planned.plan if planned else None, await self._seen.digest_before_read(call)
        if call.name in FILE_WRITERS:
            use = self._tools.change_step(call.name, change)(call.arguments)
        else:
            use = self._tools.step(call.name)(call.arguments)
        use.authority = functools.partial(self._authority.refusal, call, is_approved=is_approved)
        try:
            text = as_text(await use)
        except StepFailed as failure:
            return await answer_call(call, failure.message if failure.type == NOT_AUTHORIZED else f"Error: {failure}")
        self._notices.note_result(call, text)
        if call.name == "Read":
            self._seen.note_read(call, read, text)
        elif call.name in FILE_WRITERS and not is_failure(text):
            self._seen.note_change(call, change)
        return Message("tool", text, tool_call_id=call.id)

    async def _launch(self, call: ToolCall) -> str:
        given = checked("Agent", call.arguments)
        try:
            return await self._delegate(self._role.delegate(self._role.sub_agents[given.subagent_type]), given.prompt)
        except StepFailed as failure:
            if failure.matches(_NOT_THE_SUB_AGENTS_FAULT) or (
                failure.matches((Retryable, AccessDenied))
                and not await frontend.find_out("server is up", _YES_OR_NO, self._is_server_up)
            ):
                raise
            return f"Error: the sub-agent {failure}"

    async def _is_server_up(self) -> tuple[bool, str]:
        return await models.model_client(models.changed_model() or self._model).is_reachable(), ""


async def _wait_for(latches: list[frontend.Latch]) -> None:
    for latch in latches:
        await latch.passed()


async def _ask_a_person(call: ToolCall) -> str:
    given = checked("RequestIntervention", call.arguments)
    return await ask(f"For {given.who}: {given.question}" if given.who else given.question)

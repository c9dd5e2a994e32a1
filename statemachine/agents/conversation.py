"""The agent loop: a model call, then its tool calls, until it answers or its allowance runs out."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Final, NamedTuple

from jalon.journal.errors import JalonError, Unstorable
from jalon.journal.values.codec import Codec
from jalon.providers.models.errors import ContextTooLong, RequestRefused
from jalon.providers.models.messages import Message, Reply, ToolCall
from jalon.providers.text import json_in
from jalon.statemachine.agents import prompts, steering
from jalon.statemachine.agents.allowance import Allowance
from jalon.statemachine.agents.digests import digest, estimate_tokens
from jalon.statemachine.agents.dispatch import Pause, ToolDispatcher, answer_call, say
from jalon.statemachine.agents.notices import Notices
from jalon.statemachine.agents.occasions import occasion
from jalon.statemachine.agents.role import Role
from jalon.statemachine.agents.seen_files import SeenFiles
from jalon.statemachine.agents.speaking import OWN_VOICE, Speaker
from jalon.statemachine.core.frontend import Call, StepFailed, log, remember

MAX_MISFITS: Final = 2
COMPACT_AT: Final = 0.8
# A hand-over frees only what came after the opening, and is not worth a call for less of the window than this.
_WORTH_COMPACTING: Final = 0.1
# The system prompt and the task.
_OPENING: Final = 2
_PROBLEM: Final = Codec(str | None)


class OutputDoesNotFit(JalonError):
    pass


class Output(NamedTuple):
    """`read` gives the value of a JSON text, or raises Unstorable."""

    schema: dict[str, Any]
    read: Callable[[bytes], object]


class Brief(NamedTuple):
    """What an agent is asked. One that `listens` is a run's own, which `jalon tell` reaches.

    `earlier` is a finished run's conversation that this one continues, and `recap` its digest, for any reader who
    doesn't have it. `background` is as in `Notices`, and `files` is what `SeenFiles` knows from earlier rounds.
    """

    objective: str
    output: Output | None = None
    listens: bool = False
    earlier: Sequence[Message] = ()
    recap: str = ""
    background: Mapping[str, str] = {}
    files: Mapping[str, str] = {}


class Conversation:
    """`kept` is what people have said since the objective. Like it, that is always carried word for word."""

    def __init__(self, role: Role, speaker: Speaker, brief: Brief, delegate: Callable[[Role, str], Call[str]]) -> None:
        self.role = role
        self.speaker = speaker
        self.brief = brief
        self.allowance = Allowance(role)
        self.messages: list[Message] = []
        self.kept: list[str] = []
        # Said after the task in each opening, for as long as it holds.
        self.reminder: str | None = None
        # Set when a loop's agent has ended its round.
        self.pause: Pause | None = None
        self.notices = Notices(role, brief.background)
        self.seen = SeenFiles(role.setup.project.working_directory, brief.earlier, brief.files)
        self._delegate = delegate
        self._earlier = brief.earlier
        self._misfits = 0
        self._hand_over = ""
        # The server's last count of the tokens, and how many messages it covers.
        self._counted = (0, 0)

    @property
    def task(self) -> str:
        return "\n\n".join([self.brief.objective, *self.kept, *filter(None, [self.brief.recap])])

    @property
    def recent_work(self) -> list[Message]:
        """What has followed the task, starting with the last hand-over."""
        return [Message("assistant", self._hand_over)] * bool(self._hand_over) + self.messages[_OPENING:]

    async def open(self, *notes: str, earlier: Sequence[Message] = ()) -> None:
        output, self.messages, self._counted = self.brief.output, [], (0, 0)
        system = prompts.system_prompt(self.role, output.schema if output else None)
        # Only the first opening has them, since a hand-over takes their place.
        before, self._earlier = self._earlier, ()
        asked = [self.brief.objective, *self.kept] if before else [self.task]
        task = "\n\n".join(filter(None, [*asked, *notes, self.reminder]))
        for message in (Message("system", system), *before, Message("user", task), *earlier):
            self.messages.append(await say(message))

    async def add(self, text: str) -> None:
        self.messages.append(await say(Message("user", text)))

    async def listen(self) -> bool:
        """Take in what a person has said meanwhile, if anything."""
        heard = await steering.listen() if self.brief.listens else []
        for text in heard:
            self.kept.append(text)
            await self.add(text)
        return bool(heard)

    async def work(self, role: Role | None = None) -> str:
        """Up to its next answer. With `role`, it has that one's tools meanwhile."""
        role = role or self.role
        dispatcher = ToolDispatcher(role, self._delegate, self.notices, self.seen, self.speaker.model.name)
        await self.listen()
        while not await self.allowance.is_spent():
            self.allowance.steps += 1
            if notice := await self.notices.take():
                await self.add(notice)
            reply = await self._next_reply(role, with_tools=True)
            if reply.tool_calls:
                await self._answer(dispatcher, reply.tool_calls)
            if dispatcher.pause:
                self.pause = dispatcher.pause
                return self.pause.report
            if not await self.listen() and not reply.tool_calls:
                return reply.text
        return await self.reply_to(prompts.LAST_CALL.format(limit=self.allowance.cut_short), role) or prompts.NO_SUMMARY

    async def reply_to(self, text: str | None, role: Role | None = None) -> str:
        """One reply, with no tools."""
        return (await self._next_reply(role or self.role, with_tools=False, asked=text)).text

    async def fitted(self, text: str) -> str:
        """The answer, or a later one that fits the output."""
        # Recorded, since a resume from the command line judges by the schema, not by the type.
        while (
            self.brief.output
            and self._misfits < MAX_MISFITS
            and (problem := await remember("misfit", _PROBLEM, self._problem_with(text)))
        ):
            self._misfits += 1
            text = await self.reply_to(prompts.MISFIT.format(problem=problem))
        self._misfits = 0
        return text

    async def _answer(self, dispatcher: ToolDispatcher, calls: Sequence[ToolCall]) -> None:
        granted = self.allowance.take_tool_calls(len(calls))
        async with (
            self.allowance.excluding_sub_agents() if any(call.name == "Agent" for call in calls) else nullcontext()
        ):
            self.messages += await dispatcher.answer(calls[:granted])
        for call in calls[granted:]:
            self.messages.append(await answer_call(call, prompts.NO_MORE_CALLS))

    async def _next_reply(self, role: Role, *, with_tools: bool, asked: str | None = None) -> Reply:
        """`asked` is said last, even if a hand-over must come first."""
        if await occasion("compaction", self._why_compact):
            await self._compact()
        while True:
            can_shrink = len(self.messages) > _OPENING
            if asked:
                await self.add(asked)
            try:
                reply = await self.speaker.take_turn(OWN_VOICE, functools.partial(self._get_reply, role, with_tools))
                break
            except StepFailed as failure:
                if not (can_shrink and failure.matches(ContextTooLong)):
                    raise
            log("compaction: the server found the conversation too long")
            await self._compact()
        self.messages.append(reply.message if with_tools or not reply.tool_calls else Message("assistant", reply.text))
        if reply.usage.input_tokens:
            self._counted = (reply.usage.total_tokens, len(self.messages))
        return reply

    async def _get_reply(self, role: Role, with_tools: bool) -> Reply:
        offered = list(role.tools.values())
        try:
            reply = await self.speaker.send(OWN_VOICE, self.messages, offered if with_tools else ())
        except RequestRefused:
            # Some services refuse a conversation that has tool calls unless the tools come with it.
            if with_tools or not any(message.tool_calls for message in self.messages):
                raise
            reply = await self.speaker.send(OWN_VOICE, self.messages, offered)
        # Raised in the step, so that a resume asks the model once more.
        if self._misfits == MAX_MISFITS and (problem := self._problem_with(reply.text)):
            raise OutputDoesNotFit(f"{role.agent.name}'s answer still doesn't fit its output: {problem}")
        return reply

    def _problem_with(self, text: str) -> str | None:
        assert self.brief.output
        try:
            self.brief.output.read(json_in(text))
        except Unstorable as error:
            return str(error)
        return None

    def _why_compact(self) -> str | None:
        window, (counted, covered) = self.speaker.in_use.window, self._counted
        used = counted + estimate_tokens(self.messages[covered:])
        if used < COMPACT_AT * window or len(self.messages) == _OPENING:
            return None
        is_worth_it = used - estimate_tokens(self.messages[:_OPENING]) >= _WORTH_COMPACTING * window
        return f"about {used:,} tokens of {window:,}" if is_worth_it else None

    async def _compact(self) -> None:
        def brief(room: int) -> str:
            # What follows the task in the opening, such as an earlier hand-over, is part of the work.
            notes = Message("user", self.messages[1].text.removeprefix(self.brief.objective).strip() or "See above.")
            work = digest([notes, *self.messages[_OPENING:]], room)
            return prompts.sections({"Objective": self.task, "Conversation": work})

        self._hand_over = await self.speaker.consult("hand-over", prompts.HAND_OVER, brief)
        await self.open(prompts.HANDED_OVER.format(hand_over=self._hand_over))

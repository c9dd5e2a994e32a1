"""The agent loop: a model call, then its tool calls, until it answers or runs out of steps."""

import re
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from jalon.journal.codec import Codec
from jalon.journal.errors import JalonError, Unstorable
from jalon.providers.models.errors import Retryable
from jalon.providers.models.messages import Message, Reply
from jalon.specs.agent import DEFAULT_STEPS
from jalon.statemachine.agents import outside, prompts
from jalon.statemachine.agents.dispatch import Dispatcher, say
from jalon.statemachine.agents.role import Role
from jalon.statemachine.agents.setup import timeout_of
from jalon.statemachine.core import toolkit
from jalon.statemachine.core.calls import Call
from jalon.statemachine.core.flights import current
from jalon.statemachine.core.recorded import log
from jalon.statemachine.core.retry import Retry
from jalon.statemachine.core.steps import Step, step
from jalon.statemachine.core.workflows import Workflow

MODEL_CALLS: Final = "max_provider_calls"
LAUNCHES: Final = "max_agent_invocations"
MAX_MISFITS: Final = 3

_RETRY: Final = Retry(6, wait=0.5, jitter=0.25, on=Retryable)
_PROBLEM: Final = Codec(str | None)


class OutputDoesNotFit(JalonError):
    pass


class Output(NamedTuple):
    """`read` gives the value of a JSON text, or raises Unstorable."""

    schema: dict[str, Any]
    read: Callable[[bytes], object]


@step(effect="none", retries=_RETRY, name="choose model")
async def choose_model(name: str | None) -> str:
    chosen = await outside.model_client(current().machine.run, name).choose(name)
    return name if name and name.startswith(outside.SCRIPTED) else chosen


class Conversation:
    """Its steps take no message as an argument: the journal has each once, and a replay gathers them again."""

    def __init__(self, role: Role, model: str, output: Output | None = None) -> None:
        self._role = role
        self._model = model
        self._output = output
        self._messages: list[Message] = []
        self._turns = 0
        self._ask: Step[[int, bool], Reply] = Step(
            self._call_model,
            effect="none",
            retries=_RETRY,
            name="model",
            counts_toward=MODEL_CALLS,
            tokens=lambda reply: reply.usage.total_tokens,
        )

    async def hold(self, task: str) -> Any:
        role = self._role
        log(f"uses the model {self._model}")
        await self._say("system", prompts.system_prompt(role, self._output.schema if self._output else None))
        await self._say("user", task)
        dispatcher = Dispatcher(role, self._delegate)
        steps = role.agent.max_steps or DEFAULT_STEPS
        for _ in range(steps):
            reply = await self._next_reply(with_tools=True)
            if not reply.tool_calls:
                return await self._result(reply.text)
            self._messages += await dispatcher.answer(reply.tool_calls)
        log(f"has used its {steps} steps, and is asked for its result")
        await self._say("user", prompts.LAST_CALL)
        return await self._result((await self._next_reply(with_tools=False)).text or prompts.NO_SUMMARY)

    async def _say(self, role: Any, text: str) -> None:
        self._messages.append(await say(Message(role, text)))

    async def _next_reply(self, *, with_tools: bool) -> Reply:
        self._turns += 1
        reply = await self._ask(self._turns, with_tools)
        self._messages.append(reply.message if with_tools else Message("assistant", reply.text))
        return reply

    async def _call_model(self, turn: int, tools: bool) -> Reply:
        client = outside.model_client(current().machine.run, self._model)
        offered = list(self._role.tools.values()) if tools else []
        return await client.reply(
            agent=self._role.agent.name, model=self._model, messages=self._messages, tools=offered
        )

    async def _result(self, text: str) -> Any:
        if self._output is None:
            return text
        for misfits in range(1, MAX_MISFITS + 1):
            try:
                value, problem = self._output.read(_json_in(text)), None
            except Unstorable as error:
                value, problem = None, str(error)
            # Recorded, since a resume from the command line judges by the schema, not by the type.
            if (recorded := await toolkit.remember("misfit", _PROBLEM, problem)) is None and problem is None:
                return value
            if recorded is None or misfits == MAX_MISFITS:
                break
            await self._say("user", prompts.misfit(recorded))
            text = (await self._next_reply(with_tools=False)).text
        raise OutputDoesNotFit(f"{self._role.agent.name}'s answer still doesn't fit its output: {recorded or problem}")

    def _delegate(self, role: Role, task: str) -> Call[str]:
        async def sub_agent(task: str) -> str:
            limit_time(role)
            is_scripted = self._model.startswith(outside.SCRIPTED)
            own = outside.anchored(role.agent.model, role.setup.project.working_directory)
            model = await choose_model(own) if own and not is_scripted else self._model
            return str(await Conversation(role, model).hold(task))

        call = Workflow(sub_agent, name=role.agent.name)(task)
        call.counts_toward = LAUNCHES
        return call


def limit_time(role: Role) -> None:
    if (timeout_us := timeout_of(role.agent)) is not None:
        toolkit.limit_time(timeout_us)


def _json_in(text: str) -> bytes:
    """Models put JSON in a code fence, whatever they are told."""
    fenced = None if text.lstrip().startswith(("{", "[", '"')) else re.search(r"```\w*\s(.*)```", text, re.DOTALL)
    return (fenced[1] if fenced else text).encode()

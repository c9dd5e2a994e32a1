"""The model calls and tool calls of LangChain, which its agents and LangGraph's nodes both make."""

import dataclasses
import functools
import json
import typing
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, Final
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command, Interrupt

import jalon
from jalon.integrations import _agents, _interrupts, _turns
from jalon.integrations._langchain_messages import plain, prompt_of, reply_of
from jalon.integrations._langchain_values import CLASSES, pack, unpack


@dataclasses.dataclass
class Speaker:
    """Whose conversation the model calls of the present step go to."""

    agent: str
    conversation: str
    is_first: bool


# None where the step records its one call itself.
SPEAKER: Final[ContextVar[Speaker | None]] = ContextVar("jalon speaker", default=None)
# The classes of the graph's state, which a tool's Command may hold.
STATE_CLASSES: Final[ContextVar[tuple[type, ...]]] = ContextVar("jalon state classes", default=())


class ModelWatcher(BaseCallbackHandler):
    """Hears of every model call under a graph, and charges it to the step that makes it."""

    run_inline = raise_error = True

    def __init__(self) -> None:
        self._prompts: dict[UUID, list[BaseMessage]] = {}

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **_: Any
    ) -> None:
        if _agents.where() == "embedded":
            raise jalon.InvalidInput(
                "A model was called outside any step, so each resume would pay for it again. If a middleware calls "
                "it, put Durable before that one; if an embedded tool or node does, give that another effect."
            )
        self._prompts[run_id] = messages[0]

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        _agents.emit(str(chunk.text) if chunk else token)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        prompt, speaker = self._prompts.pop(run_id, []), SPEAKER.get()
        if speaker and _agents.where() == "step":
            replies = [it.message for each in response.generations for it in each if isinstance(it, ChatGeneration)]
            added = _turns.added_by(prompt_of(prompt), is_first=speaker.is_first)
            _turns.record(speaker.agent, speaker.conversation, added, reply_of(replies[:1]))
            speaker.is_first = False


class StreamingWatcher(ModelWatcher):
    """A model streams if one of its handlers has these two methods."""

    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[Any]) -> AsyncIterator[Any]:
        return output

    def tap_output_iter(self, run_id: UUID, output: Iterator[Any]) -> Iterator[Any]:
        return output


async def run_step(
    session: _agents.Session, step: jalon.Step[[Any], Any], given: object, body: _agents.Body, speaker: Speaker
) -> Any:
    """LangGraph steers by exceptions. They are no failures, so they are recorded as results and raised again."""

    async def steered() -> object:
        SPEAKER.set(speaker)
        attempt = _interrupts.ATTEMPT.get()
        try:
            result = await attempt.finish(body())
        except GraphInterrupt as interruption:
            # LangGraph would keep what a graph or a task has finished. Here they are part of the step.
            if attempt.has_called_graph and step.effect != "none":
                return {_agents.OUTCOME: "refused"}
            asked = interruption.args[0][0]
            return {_agents.OUTCOME: "interrupt", "value": plain(asked.value), "schema": asked.response_schema}
        except ParentCommand as command:
            return {_agents.OUTCOME: "parent", "value": command.args[0]}
        return {_agents.OUTCOME: "result", "value": result} if _agents.is_outcome(result) else pack(result)

    async def run() -> Any:
        result = unpack(await session.run_step(step.name, step, given, steered))
        if not _agents.is_outcome(result):
            return result
        match result[_agents.OUTCOME]:
            case "interrupt":
                raise GraphInterrupt([Interrupt(result["value"], response_schema=result["schema"])])
            case "parent":
                raise ParentCommand(result["value"])
            case "refused":
                raise jalon.InvalidInput(
                    f"{step.name} was interrupted after it called an agent, a graph or a @task, and an answer would "
                    f'repeat what that has done. Give it effects={{"{step.name}": "embedded"}}, and call agents and '
                    "graphs there with `await run(...)`. Each of their tools, nodes and tasks is then a step."
                )
        return result["value"]

    return await _interrupts.until_answered(session, run)


def with_plain_step(request: ToolCallRequest) -> ToolCallRequest:
    """For a tool that is a `@jalon.step`, which LangChain would take for an ordinary function."""
    if request.tool is None or not isinstance(step := _function_of(request.tool), jalon.Step):
        return request
    functions = {
        "func": None if step.is_async else step.fn,
        "coroutine": _agents.as_coroutine_function(step, step.name),
    }
    return request.override(tool=request.tool.model_copy(update=functions))


@functools.lru_cache(maxsize=4096)
def _result_classes(function: Callable[..., Any] | None) -> tuple[type, ...]:
    """Those that its annotation names, since a tool's artifact is stored as it is."""

    def named_by(annotation: Any) -> list[Any]:
        inner = [kind for each in typing.get_args(annotation) for kind in named_by(each)]
        return [annotation] if dataclasses.is_dataclass(annotation) or hasattr(annotation, "model_fields") else inner

    return tuple(named_by(typing.get_type_hints(function)["return"])) if _agents.result_type(function) else ()


def _function_of(tool: BaseTool | None) -> Callable[..., Any] | None:
    return getattr(tool, "coroutine", None) or getattr(tool, "func", None)


async def call_tool(
    request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]], effects: _agents.Effects
) -> Any:
    session, call, function = _agents.current_session(), request.tool_call, _function_of(request.tool)
    if session is None or request.tool is None:
        return await handler(with_plain_step(request))
    effect = effects.get(call["name"], "once")
    with session.child(call["id"] or call["name"]).entered() as own:
        if isinstance(function, jalon.Step) or effect == "embedded":
            return await handler(with_plain_step(request))

        async def body() -> object:
            result = await handler(request)
            is_text = isinstance(result, ToolMessage) and isinstance(result.content, str)
            return result.content if is_text and result == _answer(call, result.content) else result

        classes = (*CLASSES, *STATE_CLASSES.get(), *_result_classes(function))
        step = _agents.make_step(call["name"], effect, "max_tool_calls", _agents.result_schema(function), classes)
        result = await run_step(own, step, call["args"], body, Speaker(call["name"], own.prefix, is_first=True))
    items = result if isinstance(result, list) and result else [result]
    return result if all(isinstance(it, ToolMessage | Command) for it in items) else _answer(call, result)


def _answer(call: Any, result: object) -> ToolMessage:
    content = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    return ToolMessage(content, name=call["name"], tool_call_id=call["id"])

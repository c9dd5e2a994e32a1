"""Durable Pydantic AI agents: give the agent `capabilities=[Durable()]`, and `await run(agent, prompt)`.

An agent without that capability would be paid again at each resume, so this module puts a check in front of
`Agent.iter`, by which every run starts. Outside a workflow it only passes calls on.
"""

import asyncio
import copy
import dataclasses
import datetime
import functools
import re
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, Final, Literal, TypeVar, cast

import jalon

try:
    import pydantic_core
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelRetry, RunContext, ToolDenied
    from pydantic_ai import durable_exec as durable
    from pydantic_ai import messages as parts
    from pydantic_ai._utils import override_now_utc
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import ToolFailed, UserError
    from pydantic_ai.run import AgentRunResult
    from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, WrapperToolset

    from jalon.integrations import _agents, _turns
except ImportError as error:
    raise ImportError(
        f"jalon.integrations.pydantic_ai needs the pydantic-ai extra ({error}). "
        "Install it with: pip install 'jalon[pydantic-ai]'"
    ) from None

__all__ = ["Durable", "run"]

Output = TypeVar("Output")
_TIMED_OUT: Final = re.compile(r"Timed out after \S+ seconds\.")
_Operation = durable.DurableOperation[Any, Any, Any]


def run(
    agent: AbstractAgent[Any, Output], prompt: Any = None, *, stream: bool = False, **options: Any
) -> jalon.Call[AgentRunResult[Output]]:
    """In a workflow: `agent.run(prompt, **options)`, durably. With `stream`, its text goes to the run's stream."""
    if not isinstance(agent, AbstractAgent) or (capability := Durable.from_agent(agent)) is None:
        raise jalon.InvalidInput(
            "run takes a Pydantic AI agent that has the Durable capability, as in Agent(..., capabilities=[Durable()])."
        )
    if stream:
        options.setdefault("event_stream_handler", _read_all)
    call = _agents.start(capability.name, lambda: agent.run(prompt, **options), None, stream=stream)
    return cast(jalon.Call[AgentRunResult[Output]], call)


@dataclasses.dataclass
class _Stamps:
    """The id and the time that go into a run's messages. They must not vary, or no step could be given those."""

    run_id: str
    # When the run began, or the latest response came.
    time: datetime.datetime

    def now(self) -> datetime.datetime:
        return self.time if _agents.where() == "embedded" else datetime.datetime.now(datetime.UTC)


_STAMPS: Final[ContextVar[_Stamps]] = ContextVar("jalon stamps")


@jalon.step(name="start", effect="none")
async def _make_stamps() -> tuple[str, datetime.datetime]:
    return str(uuid.uuid4()), datetime.datetime.now(datetime.UTC)


def _checked(start_run: Any) -> Any:
    @asynccontextmanager
    async def recorded(session: _agents.Session, *args: Any, **options: Any) -> AsyncIterator[Any]:
        token = _STAMPS.set(stamps := _Stamps(*await session.child("stamps").keyed("start", _make_stamps())))
        try:
            with override_now_utc(stamps.now):
                async with start_run(*args, **options) as agent_run:
                    yield agent_run
        finally:
            _STAMPS.reset(token)

    @functools.wraps(start_run)
    def iter(agent: Agent[Any, Any], *args: Any, **options: Any) -> Any:
        if (place := _agents.where()) == "outside":
            return start_run(agent, *args, **options)
        if place == "step":
            counted = [*(options.get("capabilities") or ()), _Counted()]
            return start_run(agent, *args, **options | {"capabilities": counted})
        if Durable.from_agent(agent) is None:
            raise jalon.InvalidInput(
                f"The agent {agent.name or 'with no name'} was called outside any step, so each resume would pay for "
                "it again. Give it capabilities=[Durable()]."
            )
        return recorded(cast(_agents.Session, _agents.current_session()), agent, *args, **options)

    return iter


class _Counted(AbstractCapability[Any]):
    """An agent that a step calls has no steps of its own, and that step is charged for it."""

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: parts.ModelResponse
    ) -> parts.ModelResponse:
        added = _turns.added_by(_prompt(request_context.messages, {}), is_first=ctx.run_step <= 1)
        _turns.record((ctx.agent and ctx.agent.name) or "agent", ctx.run_id or "", added, _reply(response))
        return response


async def _read_all(ctx: RunContext[Any], events: AsyncIterable[parts.AgentStreamEvent]) -> None:
    async for _ in events:
        pass


class Durable(durable.BaseDurabilityCapability[Any]):
    """Makes each model call and tool call a step. A tool's effect is `once`, unless `effects` gives its name another.

    The other options are those of Pydantic AI's durability capabilities: `models`, `event_stream_handler` and `name`.
    """

    engine_spec = durable.DurabilityEngineSpec(
        engine_name="Jalon",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=durable.JSON_CODEC,
        # So that a replay starts no MCP server.
        toolset_lifecycles={"function": "enter-always", "mcp": "enter-in-durable-unit", "dynamic": "enter-never"},
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    )

    def __init__(self, effects: _agents.Effects | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.effects = _agents.read_effects(effects)

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        named = copy.copy(self)
        named.name = self.name or agent.name or "agent"
        return super(Durable, named).for_agent(agent)

    @property
    def in_durable_context(self) -> bool:
        return _agents.where() in ("workflow", "embedded")

    def get_durable_operation_backend(self) -> durable.DurableOperationBackend[Any]:
        return _Backend(self)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        if self.in_durable_context:
            toolset.apply(self._refuse_if_unrecorded)
        else:
            toolset = toolset.visit_and_replace(_with_plain_steps)
        return super().get_wrapper_toolset(toolset) or toolset

    def _refuse_if_unrecorded(self, leaf: AbstractToolset[Any]) -> None:
        kinds = {kind.__name__ for kind in type(leaf).__mro__}
        if leaf._executes_tools and not kinds & {"FunctionToolset", "MCPToolset", "DynamicToolset"}:
            raise UserError(
                f"The calls of {leaf.label} can't be recorded, so a resume would repeat them. "
                "Give it to the agent as DynamicToolset(lambda ctx: toolset, id=...)."
            )

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        if (session := _agents.current_session()) is None:
            return await handler()  # type: ignore[no-any-return]
        with session.child(self.name).entered():
            return await super().wrap_run(ctx, handler=handler)

    async def wrap_tool_execute(self, ctx: RunContext[Any], *, call: parts.ToolCallPart, **given: Any) -> Any:
        session = _agents.current_session()
        with session.child(call.tool_call_id).entered() if session else nullcontext():
            return await super().wrap_tool_execute(ctx, call=call, **given)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if (session := _agents.current_session()) is None or not requests.approvals:
            return None

        async def ask(call: parts.ToolCallPart) -> tuple[str, bool | ToolDenied]:
            id, arguments = call.tool_call_id, _turns.read_arguments(call.args)
            given = {name: it for name, it in requests.metadata.get(id, {}).items() if not name.startswith("_")}
            denial = await session.approve(id, call.tool_name, arguments, metadata=_plain(given))
            return id, ToolDenied(denial) if denial else True

        return requests.build_results(approvals=dict(await asyncio.gather(*map(ask, requests.approvals))))

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: parts.ModelResponse
    ) -> parts.ModelResponse:
        if self.in_durable_context:
            _STAMPS.get().time = response.timestamp
        return response

    def get_default_run_id(self) -> str | None:
        return _STAMPS.get().run_id if self.in_durable_context else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return run_id if self.in_durable_context else None

    async def durable_sleep(self, seconds: float) -> None:
        session = _agents.current_session()
        await (session.keyed("sleep", jalon.sleep(max(seconds, 0))) if session else asyncio.sleep(seconds))

    def _model_stream_event_handler(self) -> Any:
        handler = super()._model_stream_event_handler() or _read_all
        return lambda ctx, events: handler(ctx, _emitting(events))


class _PlainSteps(WrapperToolset[Any]):
    """Where nothing is recorded, a `@jalon.step` that was given as a tool is its plain function."""

    async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: Any) -> Any:
        if isinstance(step := _function_of(tool), jalon.Step):
            return await _agents.as_coroutine_function(step, step.name)(**tool_args)
        return await super().call_tool(name, tool_args, ctx, tool)


def _with_plain_steps(leaf: AbstractToolset[Any]) -> AbstractToolset[Any]:
    tools = leaf.tools.values() if isinstance(leaf, FunctionToolset) else ()
    return _PlainSteps(leaf) if any(isinstance(tool.function, jalon.Step) for tool in tools) else leaf


async def _emitting(events: AsyncIterable[parts.AgentStreamEvent]) -> AsyncIterator[parts.AgentStreamEvent]:
    async for event in events:
        match event:
            case parts.PartStartEvent(part=parts.TextPart(content=text)):
                _agents.emit(text)
            case parts.PartDeltaEvent(delta=parts.TextPartDelta(content_delta=text)):
                _agents.emit(text)
        yield event


@dataclasses.dataclass
class _Backend(durable.DurableOperationBackend[Any]):
    capability: Durable

    def bind(self, operation: _Operation) -> Any:
        return _BoundOperation(self.capability, operation)

    def config_for_tool(
        self, operation: _Operation, *, tool: object, tool_name: str
    ) -> dict[str, Any] | Literal[False]:
        is_function = getattr(operation.operation_id, "toolset_kind", None) == "function"
        return False if is_function and self.capability.effects.get(tool_name) == "embedded" else {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    def execution_attempt(self) -> int:
        return jalon.current().attempt


@dataclasses.dataclass
class _BoundOperation:
    capability: Durable
    operation: _Operation

    async def __call__(self, params: Any, *, config: object = None) -> Any:
        session, id = _agents.current_session(), self.operation.operation_id
        if session is None:
            return await self.operation.handler(params)
        if isinstance(id, durable.ToolsetCallToolId):
            payload = await self._call_tool(session, params)
        elif isinstance(id, durable.ModelRequestId | durable.ModelCompactMessagesId):
            payload = await self._call_model(session, params)
        else:
            payload = await self._call_other(session, params)
        return self.operation.result_codec.load(payload)

    async def _perform(self, params: Any) -> Any:
        with durable.durable_unit_scope():
            return self.operation.result_codec.dump(await self.operation.handler(params))

    async def _call_model(self, session: _agents.Session, params: Any) -> object:
        async def ask() -> tuple[object, _turns.Reply]:
            with durable.durable_unit_scope():
                result = await self.operation.handler(params)
            reply = _reply(result if isinstance(result, parts.ModelResponse) else result.response)
            return _without_nulls(self.operation.result_codec.dump(result)), reply

        messages = getattr(params, "request_context", params).messages
        return await session.call_model(self.capability.name, _prompt(messages, session.converted), ask)

    async def _call_tool(self, session: _agents.Session, params: Any) -> object:
        name, function = params.ctx.tool_name or params.name, _function_of(getattr(params, "tool", None))
        if isinstance(function, jalon.Step):
            return await _call_step(function, params.tool_args)

        async def body() -> object:
            payload = await self._perform(params)
            # The tool may have done its work, or be at it still, and the model would call it again.
            if effect == "once" and payload["kind"] == "model_retry" and _TIMED_OUT.fullmatch(payload["message"]):
                raise jalon.OutcomeUnknown(payload["message"])
            said = {field for field, value in payload.items() if value is not None}
            is_plain = payload["kind"] == "tool_return" and said <= {"kind", "result"}
            return (
                payload["result"]
                if is_plain and not _agents.is_outcome(payload["result"])
                else {_agents.OUTCOME: payload}
            )

        effects = self.capability.effects
        if (effect := effects.get(name) or effects.get(params.name, "once")) == "embedded":
            raise UserError(f"Only a function can be embedded, and {name} is not one. Give it another effect.")
        step = _agents.make_step(name, effect, "max_tool_calls", _agents.result_schema(function))
        result = await session.run_tool(step, _arguments(params), body, params.ctx.deps, params.ctx.usage)
        return result[_agents.OUTCOME] if _agents.is_outcome(result) else {"kind": "tool_return", "result": result}

    async def _call_other(self, session: _agents.Session, params: Any) -> object:
        """Listing tools and the like have no effect. A capability's own operation may have any."""
        id = self.operation.operation_id
        name = durable.JournalOperationNamer("").operation_name(id).removeprefix("__").removeprefix("capability__")
        effect = self.capability.effects.get(name, "once" if isinstance(id, durable.CapabilityOperationId) else "none")
        ctx = getattr(params, "ctx", None) or getattr(params, "run_context", None)

        key = f"{name} {ctx.tool_call_id}" if ctx and ctx.tool_call_id else name
        return await session.run_step(key, _agents.make_step(name, effect), {}, lambda: self._perform(params))


def _without_nulls(payload: Any) -> dict[str, Any]:
    """Most of a response's fields are unset, and come back as their defaults."""
    usage = {name: count for name, count in payload.get("usage", {}).items() if count}
    return {name: it for name, it in (payload | {"usage": usage}).items() if it is not None and it != {}}


async def _call_step(step: jalon.Step[..., Any], arguments: dict[str, Any]) -> object:
    try:
        return {"kind": "tool_return", "result": await _agents.as_coroutine_function(step, step.name)(**arguments)}
    except jalon.StepFailed as failed:
        for kind in (ModelRetry, ToolFailed):
            if failed.matches(kind):
                raise kind(failed.message) from failed
        raise


def _function_of(tool: Any) -> Callable[..., Any] | None:
    """The function behind a tool, if it has one."""
    return getattr(getattr(getattr(tool, "call_func", None), "__self__", None), "function", None)


def _arguments(params: Any) -> object:
    """As the model wrote them. Validation may fill in a default that differs each time, such as a new id."""
    replies = (each for each in reversed(params.ctx.messages) if isinstance(each, parts.ModelResponse))
    reply = next(replies, None)
    calls = [it for it in (reply.tool_calls if reply else ()) if it.tool_call_id == params.ctx.tool_call_id]
    written = _turns.read_arguments(calls[0].args) if len(calls) == 1 else None
    return {name: _plain(it) for name, it in params.tool_args.items() if written is None or name in written}


def _plain(value: object) -> Any:
    return pydantic_core.to_jsonable_python(value, fallback=lambda it: type(it).__name__, bytes_mode="base64")


def _prompt(messages: Sequence[parts.ModelMessage], converted: dict[int, Any]) -> list[_turns.Message]:
    """`converted` keeps each message of the last prompt by its id, since most are in the next one too."""
    requests = (each for each in reversed(messages) if isinstance(each, parts.ModelRequest))
    instructions = next((each.instructions for each in requests if each.instructions), None)
    prompt = [_turns.message("system", instructions)] if instructions else []
    now = {id(each): converted.get(id(each)) or (each, list(_messages(each))) for each in messages}
    converted.clear()
    converted.update(now)
    return prompt + [message for each in messages for message in now[id(each)][1]]


def _messages(given: parts.ModelMessage) -> Iterator[_turns.Message]:
    if isinstance(given, parts.ModelResponse):
        calls = [_turns.tool_call(call.tool_call_id, call.tool_name, call.args) for call in given.tool_calls]
        yield _turns.message("assistant", given.text or "", calls)
        return
    for part in given.parts:
        match part:
            case parts.SystemPromptPart():
                yield _turns.message("system", part.content)
            case parts.UserPromptPart():
                items = [part.content] if isinstance(part.content, str) else part.content
                yield _turns.message("user", "\n".join(map(_text, items)))
            case parts.ToolReturnPart():
                yield _turns.message("tool", part.model_response_str(), answers=part.tool_call_id)
            case parts.RetryPromptPart(tool_name=None):
                yield _turns.message("user", part.model_response())
            case parts.RetryPromptPart():
                yield _turns.message("tool", part.model_response(), answers=part.tool_call_id)


def _text(item: Any) -> str:
    if isinstance(text := getattr(item, "content", item), str):
        return text
    return _turns.attachment(item.kind, getattr(item, "data", None) or getattr(item, "url", None))


def _reply(response: parts.ModelResponse) -> _turns.Reply:
    usage = response.usage
    # Pydantic AI prices a response that has no cost, and would do so again at each replay.
    if usage.cost is None:
        with suppress(LookupError, ValueError):
            usage.cost = response.cost().total_price
    tokens = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    return _turns.Reply(list(_messages(response)), response.model_name, *tokens, usage.cost)


Agent.iter = _checked(Agent.iter)  # type: ignore[method-assign]

"""Durable Pydantic AI agents: give the agent `capabilities=[Durable()]`, and `await run(agent, prompt)`."""

import asyncio
import copy
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import nullcontext
from typing import Any, TypeVar, cast

import jalon

try:
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, RunContext, ToolDenied
    from pydantic_ai import durable_exec as durable
    from pydantic_ai import messages as parts
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import UserError
    from pydantic_ai.run import AgentRunResult
    from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, WrapperToolset

    from jalon.integrations import _agents, _pydantic_runs, _turns
    from jalon.integrations._pydantic_operations import Backend, function_of
except ImportError as error:
    raise ImportError(
        f"jalon.integrations.pydantic_ai needs the pydantic-ai extra ({error}). "
        "Install it with: pip install 'jalon[pydantic-ai]'"
    ) from None

__all__ = ["Durable", "run"]

Output = TypeVar("Output")


def run(
    agent: AbstractAgent[Any, Output], prompt: Any = None, *, stream: bool = False, **options: Any
) -> jalon.Call[AgentRunResult[Output]]:
    """Return a durable call of `agent.run(prompt, **options)`, for a workflow to await.

    The agent must have the `Durable` capability. With `stream=True`, the model's text goes to the run's stream.
    """
    if not isinstance(agent, AbstractAgent) or (capability := Durable.from_agent(agent)) is None:
        raise jalon.InvalidInput(
            "run takes a Pydantic AI agent that has the Durable capability, as in Agent(..., capabilities=[Durable()])."
        )
    if stream:
        options.setdefault("event_stream_handler", _read_all)
    call = _agents.start(capability.name, lambda: agent.run(prompt, **options), None, stream=stream)
    return cast(jalon.Call[AgentRunResult[Output]], call)


async def _read_all(ctx: RunContext[Any], events: AsyncIterable[parts.AgentStreamEvent]) -> None:
    async for _ in events:
        pass


class Durable(durable.BaseDurabilityCapability[Any]):
    """A capability that makes each of a Pydantic AI agent's model calls and tool calls a step.

    Args:
        effects: Effects by tool name, such as `{"lookup": "none"}`. Any other tool's effect is `"once"`.
        **options: The options of Pydantic AI's durability capabilities: `models`, `event_stream_handler` and `name`.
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
        return Backend(self.name, self.effects)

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
            denial = await session.approve(id, call.tool_name, arguments, metadata=_turns.as_json(given))
            return id, ToolDenied(denial) if denial else True

        return requests.build_results(approvals=dict(await asyncio.gather(*map(ask, requests.approvals))))

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: parts.ModelResponse
    ) -> parts.ModelResponse:
        if self.in_durable_context:
            _pydantic_runs.RUN.get().time = response.timestamp
        return response

    def get_default_run_id(self) -> str | None:
        return _pydantic_runs.RUN.get().run_id if self.in_durable_context else None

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
        if isinstance(step := function_of(tool), jalon.Step):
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


Agent.iter = _pydantic_runs.checked(Agent.iter, Durable)  # type: ignore[method-assign]

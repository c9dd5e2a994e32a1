"""Durable LangChain agents: give `create_agent` the `middleware=[Durable()]`, and `await run(agent, input)`."""

import typing
from collections.abc import Awaitable, Callable
from typing import Any, cast

import jalon

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langgraph.config import get_config
    from langgraph.graph.state import CompiledStateGraph
    from langgraph.prebuilt.tool_node import ToolCallRequest

    from jalon.integrations import _agents, _graphs, _langchain_calls, _langchain_messages, _langchain_values, _turns
except ImportError as error:
    raise ImportError(
        f"jalon.integrations.langchain needs the langchain extra ({error}). "
        "Install it with: pip install 'jalon[langchain]'"
    ) from None

__all__ = ["Durable", "run"]


def run(agent: _graphs.Graph, input: Any, *, stream: bool = False, **options: Any) -> jalon.Call[Any]:
    """Return a durable call of `agent.ainvoke(input, **options)`, for a workflow to await.

    The agent must have the `Durable` middleware. With `stream=True`, the model's text goes to the run's stream.
    """
    if not isinstance(agent, CompiledStateGraph) or _graphs.AGENT_MARK not in agent.nodes:
        raise jalon.InvalidInput(
            "run takes a LangChain agent with the Durable middleware, as in create_agent(..., middleware=[Durable()])."
        )
    return cast(jalon.Call[Any], _graphs.start(agent, input, None, stream, options))


class Durable(AgentMiddleware[Any, Any, Any]):
    """Middleware that makes each of a LangChain agent's model calls and tool calls a step.

    Put it last in the list, so that each attempt of another middleware's retry or fallback is a separate step.

    Args:
        effects: Effects by tool name, such as `{"lookup": "none"}`. Any other tool's effect is `"once"`.
    """

    def __init__(self, effects: _agents.Effects | None = None) -> None:
        super().__init__()
        self.effects = _agents.read_effects(effects)

    @property
    def name(self) -> str:
        return _graphs.AGENT_MARK.partition(".")[0]

    def before_agent(self, state: Any, runtime: Any) -> None:
        if _agents.current_session():
            raise jalon.InvalidInput("This agent's calls can't be recorded. Call it with: await run(agent, input)")

    async def abefore_agent(self, state: Any, runtime: Any) -> None:
        self.before_agent(state, runtime)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], ModelResponse[Any]]) -> Any:
        return handler(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return handler(_langchain_calls.with_plain_step(request))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        return await _langchain_calls.call_tool(request, handler, self.effects)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        if (session := _agents.current_session()) is None:
            return await handler(request)

        async def ask() -> tuple[object, _turns.Reply]:
            _langchain_calls.SPEAKER.set(None)
            response = await handler(request)
            result = [_langchain_values.pack(response.result), response.structured_response]
            return result, _langchain_messages.reply_of(response.result)

        prompt = _langchain_messages.prompt_of([*filter(None, [request.system_message]), *request.messages])
        schema = getattr(request.response_format, "schema", request.response_format)
        classes = [kind for kind in (schema, *typing.get_args(schema)) if isinstance(kind, type)]
        agent = get_config()["metadata"].get("lc_agent_name") or "agent"
        messages, structured = await session.call_model(agent, prompt, ask, (*_langchain_values.CLASSES, *classes))
        return ModelResponse(_langchain_values.unpack(messages), structured)

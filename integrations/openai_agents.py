"""Durable agents of the OpenAI Agents SDK: `await run(agent, prompt)`, with the agent unchanged.

Guardrails and `as_tool` start runs of their own. So that those are recorded too, this module puts a runner in front
of the SDK's default one. Outside a workflow it only passes calls on.
"""

import asyncio
import copy
import dataclasses
import logging
import weakref
from collections.abc import Callable
from typing import Any, Final, cast

import jalon

try:
    import agents
    import pydantic
    from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner
    from agents.tool import set_function_tool_failure_error_function, with_function_tool_failure_error_handler

    from jalon.integrations import _agents, _turns
    from jalon.integrations._openai_models import RecordedModel, RecordedProvider, Speaker
except ImportError as error:
    raise ImportError(
        f"jalon.integrations.openai_agents needs the openai-agents extra ({error}). "
        "Install it with: pip install 'jalon[openai-agents]'"
    ) from None

__all__ = ["run"]

_LOCAL_TOOLS: Final = (agents.ComputerTool, agents.CustomTool, agents.ApplyPatchTool, agents.LocalShellTool)
_OUTPUTS: Final = (agents.ToolOutputText, agents.ToolOutputImage, agents.ToolOutputFileContent)
_JSON: Final[pydantic.TypeAdapter[Any]] = pydantic.TypeAdapter(pydantic.JsonValue)


def run(
    agent: agents.Agent[Any],
    prompt: Any,
    *,
    effects: _agents.Effects | None = None,
    stream: bool = False,
    **options: Any,
) -> jalon.Call[agents.RunResult]:
    """Return a durable call of `Runner.run(agent, prompt, **options)`, for a workflow to await.

    Args:
        effects: Effects by tool name, such as `{"lookup": "none"}`. Any other tool's effect is `"once"`.
        stream: Send the model's text to the run's stream.
    """
    if not isinstance(agent, agents.Agent):
        raise jalon.InvalidInput(f"run takes an Agent of the OpenAI Agents SDK, not {agent!r:.80}.")
    _install_runner()
    call = _agents.start(agent.name, lambda: agents.Runner.run(agent, prompt, **options), effects, stream=stream)
    return cast(jalon.Call[agents.RunResult], call)


class _Runner(AgentRunner):
    def __init__(self, inner: AgentRunner) -> None:
        self._inner = inner

    async def run(self, starting_agent: agents.Agent[Any], input: Any, **options: Any) -> agents.RunResult:
        if _agents.where() == "outside" and not _has_steps(starting_agent, set()):
            return await self._inner.run(starting_agent, input, **options)
        team = _Team(starting_agent.name)
        agent, options = team.adapt(starting_agent), team.adapt_options(options)
        result = await self._inner.run(agent, input, **options)
        while team.session and result.interruptions:
            state = result.to_state()
            denials = await asyncio.gather(*(_ask(team.session, item) for item in result.interruptions))
            for item, denial in zip(result.interruptions, denials, strict=True):
                state.reject(item, rejection_message=denial) if denial else state.approve(item)
            # The state has these, and the SDK refuses them beside it.
            options |= dict.fromkeys(("context", "previous_response_id", "conversation_id"))
            result = await self._inner.run(agent, state, **options)
        result._last_agent = team.original_of(result.last_agent)
        return result

    def run_sync(self, starting_agent: agents.Agent[Any], input: Any, **options: Any) -> agents.RunResult:
        if _agents.current_session():
            raise jalon.InvalidInput("Runner.run_sync can't be recorded. Use `await Runner.run(...)`.")
        return self._inner.run_sync(starting_agent, input, **options)

    def run_streamed(self, starting_agent: agents.Agent[Any], input: Any, **options: Any) -> agents.RunResultStreaming:
        if _agents.where() != "outside" or _has_steps(starting_agent, set()):
            team = _Team(starting_agent.name)
            starting_agent, options = team.adapt(starting_agent), team.adapt_options(options)
        return self._inner.run_streamed(starting_agent, input, **options)


def _has_steps(agent: Any, seen: set[int]) -> bool:
    """Whether a `@jalon.step` is among its tools or its handoffs'. The SDK can't call one, even outside a workflow."""
    seen.add(id(agent))
    targets = [it if isinstance(it, agents.Agent) else it._agent_ref and it._agent_ref() for it in agent.handoffs]
    return any(isinstance(getattr(tool, "__wrapped__", None), jalon.Step) for tool in agent.tools) or any(
        _has_steps(it, seen) for it in targets if it and id(it) not in seen
    )


def _install_runner() -> None:
    if not isinstance(runner := get_default_agent_runner(), _Runner):
        set_default_agent_runner(_Runner(runner))


async def _ask(session: _agents.Session, item: agents.ToolApprovalItem) -> str | None:
    return await session.approve(item.call_id or "", item.name or "", _turns.read_arguments(item.arguments))


class _Team:
    """Copies of the agents of one run, whose models and tools are steps. Inside a step, they only count tokens."""

    def __init__(self, name: str) -> None:
        outer = _agents.current_session()
        self.session = outer and outer.child(name)
        self._speaker = Speaker(self.session, name)
        # By the original's id, with the original, which that keeps from being reused.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def original_of(self, agent: agents.Agent[Any]) -> agents.Agent[Any]:
        return next((original for original, it in self._copies.values() if it is agent), agent)

    def adapt_options(self, options: dict[str, Any]) -> dict[str, Any]:
        given = options.get("run_config") or {}
        config = agents.RunConfig(**given) if isinstance(given, dict) else copy.copy(given)
        if config.sandbox and self.session:
            raise jalon.InvalidInput("A sandbox's commands can't be recorded. Run that agent inside a step.")
        config.model_provider = RecordedProvider(config.model_provider, self._speaker)
        config.model = self._adapt_model(config.model)
        memory = options.get("session")
        if memory is not None and self.session:
            options = options | {"session": _RecordedMemory(memory, self.session)}
        return options | {"run_config": config}

    def _adapt_model(self, model: Any) -> Any:
        return RecordedModel(model, self._speaker) if isinstance(model, agents.Model) else model

    def adapt(self, agent: agents.Agent[Any]) -> agents.Agent[Any]:
        # A hook may have been given a copy, and pass it on.
        agent = vars(agent).get("_jalon_original", agent)
        if id(agent) in self._copies:
            return cast(agents.Agent[Any], self._copies[id(agent)][1])
        adapted: agents.Agent[Any] = copy.copy(agent)
        self._copies[id(agent)] = agent, adapted

        async def get_all_tools(context: agents.RunContextWrapper[Any]) -> list[agents.Tool]:
            # The SDK asks this before each turn, and a model is not told whose turn it is.
            self._speaker.agent = agent.name
            return [self._adapt_tool(tool) for tool in await agent.get_all_tools(context)]

        vars(adapted).update(get_all_tools=get_all_tools, _jalon_original=agent)
        adapted.model = self._adapt_model(agent.model)
        adapted.handoffs = [self._adapt_handoff(each) for each in agent.handoffs]
        return adapted

    def _adapt_handoff(self, handoff: Any) -> Any:
        if isinstance(handoff, agents.Agent):
            return self.adapt(handoff)

        async def invoke(context: agents.RunContextWrapper[Any], arguments: str) -> agents.Agent[Any]:
            return self.adapt(await handoff.on_invoke_handoff(context, arguments))

        adapted = copy.copy(handoff)
        adapted.on_invoke_handoff = invoke
        if target := handoff._agent_ref and handoff._agent_ref():
            # A run's state finds its agents through these.
            adapted._agent_ref = weakref.ref(self.adapt(target))
        return adapted

    def _adapt_tool(self, tool: agents.Tool) -> agents.Tool:
        if self.session and (isinstance(tool, _LOCAL_TOOLS) or getattr(tool, "executor", None)):
            raise jalon.InvalidInput(
                f"The calls of a {type(tool).__name__} can't be recorded, so a resume would repeat them. "
                "Make it a function tool, or run that agent inside a step."
            )
        if not isinstance(tool, agents.FunctionTool):
            return tool
        if id(tool) not in self._copies:
            self._copies[id(tool)] = tool, _recorded_tool(tool, self.session)
        return cast(agents.Tool, self._copies[id(tool)][1])


def _recorded_tool(tool: agents.FunctionTool, session: _agents.Session | None) -> agents.FunctionTool:
    function = getattr(tool, "__wrapped__", None)
    # The SDK's handler of errors moves outside the step, so that the journal sees a failure as one.
    inner = set_function_tool_failure_error_function(copy.copy(tool), None)
    effect = (session.effects if session else {}).get(tool.name, "embedded" if tool._is_agent_tool else "once")
    if isinstance(function, jalon.Step):
        step = _agents.as_coroutine_function(function, function.name)
        inner, effect = agents.function_tool(step, failure_error_function=None, strict_mode=False), "embedded"
    elif session is None:
        return tool

    async def invoke(context: Any, arguments: str) -> Any:
        if session is None:
            return await inner.on_invoke_tool(context, arguments)
        with session.child(context.tool_call_id).entered() as own:
            if effect == "embedded":
                return await inner.on_invoke_tool(context, arguments)

            async def body() -> object:
                return _dump(await inner.on_invoke_tool(context, arguments), function)

            step = _agents.make_step(tool.name, effect, "max_tool_calls", _agents.result_schema(function))
            return _load(await own.run_tool(step, _turns.read_arguments(arguments), body, context.context), function)

    handles_errors = hasattr(tool.on_invoke_tool, "__agents_bind_function_tool__")
    handled = with_function_tool_failure_error_handler(invoke, _log_failure)
    return dataclasses.replace(tool, on_invoke_tool=handled if handles_errors else invoke)


def _log_failure(tool: agents.FunctionTool, error: Exception, arguments: str) -> None:
    logging.getLogger("openai.agents").debug("Tool %s failed, and the model is told so", tool.name)


def _dump(result: Any, function: Callable[..., Any] | None) -> object:
    """JSON from which `_load` makes the result again, or else the text that the model would get."""
    items = result if isinstance(result, list | tuple) else [result]
    if items and all(isinstance(item, _OUTPUTS) for item in items):
        return {_agents.OUTCOME: [item.model_dump(mode="json", exclude_none=True) for item in items]}
    for adapter in filter(None, (_agents.result_type(function), _JSON)):
        try:
            data = adapter.dump_python(result, mode="json", by_alias=True, warnings="error")
            if not _agents.is_outcome(data) and str(_load(data, function)) == str(result):
                return data
        except ValueError:
            continue
    return {_agents.OUTCOME: str(result)}


def _load(data: object, function: Callable[..., Any] | None) -> object:
    if _agents.is_outcome(data):
        return data[_agents.OUTCOME]
    try:
        return (_agents.result_type(function) or _JSON).validate_python(data)
    except ValueError:
        return data


class _RecordedMemory:
    """The SDK's session, which a replay must read as it was and must not add to again."""

    def __init__(self, memory: agents.Session, session: _agents.Session) -> None:
        self._memory: agents.Session = memory._memory if isinstance(memory, _RecordedMemory) else memory
        self._session = session
        self.session_id, self.session_settings = memory.session_id, getattr(memory, "session_settings", None)

    async def _call(self, method: str, effect: str, **given: Any) -> Any:
        step = _agents.make_step(f"session.{method}", effect)
        body = lambda: getattr(self._memory, method)(**given)  # noqa: E731
        return await self._session.run_step(step.name, step, {"session_id": self.session_id, **given}, body)

    async def get_items(self, limit: int | None = None) -> Any:
        return await self._call("get_items", "none", **({} if limit is None else {"limit": limit}))

    async def add_items(self, items: list[Any]) -> None:
        await self._call("add_items", "once", items=items)

    async def pop_item(self) -> Any:
        return await self._call("pop_item", "once")

    async def clear_session(self) -> None:
        await self._call("clear_session", "once")


_install_runner()

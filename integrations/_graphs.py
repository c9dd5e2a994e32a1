"""Runs a copy of a LangGraph graph whose nodes and conditional edges are steps, and whose interrupts are requests.

It needs no checkpointer, since a replay rebuilds the state. While a node waits for an answer, the others go on.
"""

import asyncio
import copy
import dataclasses
import functools
import inspect
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Final, TypedDict

from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import ensure_config, merge_configs, var_child_runnable_config
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.store.memory import InMemoryStore

import jalon
from jalon.integrations import _agents, _interrupts, _langchain_calls, _langchain_values
from jalon.integrations._langchain_messages import MessageIds, plain

Graph = CompiledStateGraph[Any, Any, Any, Any]

# The node of the middleware's hook, by which its agents are known. It refuses to run in a workflow, except in a copy.
AGENT_MARK: Final = "Durable.before_agent"
_SCRATCHPAD: Final = "__pregel_scratchpad"
_CALL_TASK: Final = "__pregel_call"
# Whether the graph that is about to start is one of our copies.
_IS_COPY: Final = ContextVar("jalon is copy", default=False)
_UPDATE_SCHEMA: Final = b'{"type":["object","array","null"]}'


def start(graph: Graph, input: Any, effects: _agents.Effects | None, stream: bool, options: dict[str, Any]) -> Any:
    async def work() -> Any:
        if (session := _agents.current_session()) is None:
            return await graph.ainvoke(input, **options)
        config: Any = options.pop("config", None) or {}
        inherited: Any = merge_configs(ensure_config(), config).get("callbacks")
        watcher = _langchain_calls.StreamingWatcher if session.streams else _langchain_calls.ModelWatcher
        if not any(
            isinstance(it, _langchain_calls.ModelWatcher) for it in getattr(inherited, "handlers", inherited or ())
        ):
            config = merge_configs(config, {"callbacks": [watcher()]})
        if options.get("interrupt_before") or options.get("interrupt_after"):
            raise _no_breakpoints()
        ids = MessageIds(graph.channels, await session.keyed("message ids", jalon.uuid()))
        return await _run_copy(_adapt(graph, ids.seed), ids.fill(copy.copy(input), ""), config, **options)

    return _agents.start(graph.get_name(), work, effects, stream=stream)


async def _run_copy(graph: Graph, input: Any, config: RunnableConfig, **options: Any) -> Any:
    token = _IS_COPY.set(True)
    try:
        return await graph.ainvoke(input, config, **options)
    finally:
        _IS_COPY.reset(token)


def _no_breakpoints() -> jalon.InvalidInput:
    return jalon.InvalidInput(
        "interrupt_before and interrupt_after ask no question, so nothing can answer them. Use interrupt() in a node."
    )


def _adapt(graph: Graph, seed: uuid.UUID) -> Graph:
    if isinstance(graph.checkpointer, InMemorySaver):
        jalon.log(f"The checkpointer of {graph.name} is not used. To go on with a thread, give its messages as input.")
    elif isinstance(graph.checkpointer, BaseCheckpointSaver):
        raise jalon.InvalidInput(
            f"{graph.name} has a checkpointer, which each resume would write to again. Take it out, since the journal "
            "keeps the run. To go on with a thread, give its messages as input."
        )
    if isinstance(graph.store, InMemoryStore):
        jalon.log(f"The store of {graph.name} is in memory, so a resume won't find what recorded nodes have put in it.")
    if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
        raise _no_breakpoints()
    builder: StateGraph[Any, Any, Any, Any] = copy.copy(graph.builder)
    ids, is_agent = MessageIds(graph.channels, seed), AGENT_MARK in builder.nodes
    classes = (*builder.schemas, *_langchain_calls.STATE_CLASSES.get())
    # A cached node would be a step at one time and not at another.
    builder.nodes = {
        name: dataclasses.replace(spec, runnable=_Node(name, spec.runnable, ids, classes, is_agent), cache_policy=None)
        for name, spec in builder.nodes.items()
    }
    if not is_agent:
        builder.branches = copy.copy(builder.branches)
        for source, branches in builder.branches.items():
            builder.branches[source] = {
                name: branch._replace(path=_Router(name, branch.path, classes)) for name, branch in branches.items()
            }
    compiled = builder.compile()
    return graph.copy({"nodes": compiled.nodes, "channels": compiled.channels, "checkpointer": False})


class _Recorded(Runnable[Any, Any]):
    # An agent's model calls belong to the conversation of the whole graph.
    _is_model = False

    def __init__(self, name: str, inner: Any, classes: tuple[type, ...]) -> None:
        self.name: str = name
        self._inner = inner
        self._classes = (*_langchain_values.CLASSES, *classes)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **given: Any) -> Any:
        raise NotImplementedError("A durable graph is run with ainvoke.")

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **given: Any) -> Any:
        assert config
        if self.name == AGENT_MARK:
            return None
        outer, own = self._session(config)
        _IS_COPY.set(False)
        _langchain_calls.STATE_CLASSES.set(self._classes[len(_langchain_values.CLASSES) :])
        var_child_runnable_config.set(config := _with_hooks(config))
        # The steps that came before an interrupt are not made again when the code around them is.
        attempts = (outer if self._is_model else own).attempts()

        async def attempt() -> Any:
            with next(attempts).entered() as session:
                return await self._run(outer, session, input, config)

        return self._with_ids(await _interrupts.until_answered(own, attempt), own.prefix, input)

    async def _run(self, outer: _agents.Session, own: _agents.Session, input: Any, config: RunnableConfig) -> Any:
        raise NotImplementedError

    def _with_ids(self, result: Any, place: str, state: Any) -> Any:
        return result

    def _session(self, config: RunnableConfig) -> tuple[_agents.Session, _agents.Session]:
        """That of the graph, and one for this task of it."""
        session, metadata = _agents.current_session(), config["metadata"]
        assert session
        path = [str(part) for part in metadata["langgraph_path"][1:] if type(part) is int]
        return session, session.child(" ".join([self.name, str(metadata["langgraph_step"]), *path]))

    async def _run_step(
        self, outer: _agents.Session, own: _agents.Session, step: Any, input: Any, config: RunnableConfig
    ) -> Any:
        speaker = _langchain_calls.Speaker(self.name, outer.prefix, is_first=self.name not in outer.speakers)
        body: Callable[[], Any] = lambda: self._inner.ainvoke(input, config)  # noqa: E731
        result = await _langchain_calls.run_step(own, step, plain(input), body, speaker)
        outer.speakers.add(self.name)
        return result


class _Router(_Recorded):
    """A conditional edge may ask a model which way to go."""

    async def _run(self, outer: _agents.Session, own: _agents.Session, input: Any, config: RunnableConfig) -> Any:
        if (effect := outer.effects.get(self.name, "none")) == "embedded":
            return await self._inner.ainvoke(input, config)
        step = _agents.make_step(self.name, effect, None, classes=self._classes)
        return await self._run_step(outer, own, step, input, config)


class _Node(_Recorded):
    def __init__(self, name: str, inner: Any, ids: MessageIds, classes: tuple[type, ...], is_of_agent: bool) -> None:
        super().__init__(name, inner, classes)
        self._ids = ids
        self._effect = "once"
        # The middleware makes steps of an agent's model calls and tool calls.
        self._is_recorded_inside = is_of_agent and name in ("model", "tools")
        self._is_model = is_of_agent and name == "model"
        if isinstance(inner, CompiledStateGraph):
            self._inner, self._effect = _adapt(inner, ids.seed), "embedded"
        elif is_of_agent:
            self._effect = "none"
        elif isinstance(inner, ToolNode):
            self._inner, self._effect = _with_steps(inner), "embedded"

    def _with_ids(self, result: Any, place: str, state: Any) -> Any:
        return self._ids.fill(result, place, state)

    async def _run(self, outer: _agents.Session, own: _agents.Session, input: Any, config: RunnableConfig) -> Any:
        if isinstance(step := getattr(self._inner, "func", None), jalon.Step):
            return await own.keyed(step.name, step(input))
        if self._is_recorded_inside or (effect := outer.effects.get(self.name, self._effect)) == "embedded":
            if isinstance(self._inner, CompiledStateGraph):
                return await _run_copy(self._inner, input, config)
            return await self._inner.ainvoke(input, config)
        step = _agents.make_step(self.name, effect, "max_tokens", _UPDATE_SCHEMA, self._classes)
        return await self._run_step(outer, own, step, input, config)


def _with_hooks(config: RunnableConfig) -> RunnableConfig:
    """A config under which we hear of each interrupt, each graph and each `@task` that a node calls."""
    own, loop = config["configurable"], asyncio.get_running_loop()

    def count_subgraph() -> object:
        if _agents.where() == "embedded" and not _IS_COPY.get():
            raise jalon.InvalidInput(
                "An agent or a graph was called outside any step, so each resume would run it again. "
                "Call it with: await run(agent, input)"
            )
        _interrupts.ATTEMPT.get().has_called_graph = True
        return own[_SCRATCHPAD].subgraph_counter()

    def call_task(function: Any, given: Any, **options: Any) -> Any:
        work = _run_task(function, given, options["retry_policy"], options["timeout"])
        try:
            future: Any = asyncio.get_running_loop().create_task(work)
        except RuntimeError:
            # A sync node runs in a thread.
            future = asyncio.run_coroutine_threadsafe(work, loop)
        _interrupts.ATTEMPT.get().tasks.append(future)
        return future

    scratchpad = dataclasses.replace(_interrupts.with_answers(own[_SCRATCHPAD]), subgraph_counter=count_subgraph)
    return {**config, "configurable": {**own, _SCRATCHPAD: scratchpad, _CALL_TASK: call_task}}


class _Task(TypedDict, total=False):
    given: Any
    result: Any


async def _run_task(function: Any, given: Any, retry_policy: Any, timeout: Any) -> Any:
    """A `@task` is run as a graph of one node, so it is a step wherever a node would be."""

    def call(state: _Task) -> _Task:
        return {"result": function(*given[0], **given[1])}

    async def call_async(state: _Task) -> _Task:
        return {"result": await call(state)["result"]}

    name, node = function.__name__, call_async if inspect.iscoroutinefunction(function) else call
    graph = StateGraph(_Task).add_node(name, node, retry_policy=retry_policy or None, timeout=timeout)
    compiled = graph.add_edge(START, name).compile(name=name)
    return (await start(compiled, {"given": given}, None, False, {}))["result"]


def _with_steps(tools: ToolNode) -> ToolNode:
    """A copy in which each tool call is a step of its own."""
    adapted, earlier = copy.copy(tools), tools._awrap_tool_call
    if tools._wrap_tool_call and not earlier:
        raise jalon.InvalidInput(f"The ToolNode {tools.name} has a wrap_tool_call. Give it an awrap_tool_call too.")

    async def call(request: Any, handler: Any) -> Any:
        session = _agents.current_session()
        effects = session.effects if session else {}
        recorded = functools.partial(_langchain_calls.call_tool, handler=handler, effects=effects)
        return await (earlier(request, recorded) if earlier else recorded(request))

    adapted._awrap_tool_call, adapted.afunc = call, adapted._afunc
    return adapted

"""Runs a copy of a LangGraph graph whose nodes and conditional edges are steps, and whose interrupts are requests.

It needs no checkpointer, since a replay rebuilds the state. A node that interrupts is run again with the answer, as
LangGraph would do, while the other nodes go on.
"""

import asyncio
import copy
import dataclasses
import functools
import itertools
import uuid
from collections import deque
from collections.abc import Callable
from typing import Annotated, Any, Final

import msgspec
import pydantic_core
from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import ensure_config, merge_configs, var_child_runnable_config
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt
from langgraph.graph import StateGraph, add_messages
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Interrupt, Send

import jalon
from jalon.integrations import _agents, _langchain_calls, _langchain_values

Graph = CompiledStateGraph[Any, Any, Any, Any]

# The node of the middleware's hook, by which its agents are known. It refuses to run in a workflow, except in a copy.
AGENT_MARK: Final = "Durable.before_agent"
_SCRATCHPAD: Final = "__pregel_scratchpad"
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
        ids = _MessageIds(graph, await session.keyed("message ids", jalon.uuid()))
        return await _adapt(graph, ids.seed).ainvoke(ids.fill(copy.copy(input), ""), config, **options)

    return _agents.start(graph.get_name(), work, effects, stream=stream)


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
    if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
        raise _no_breakpoints()
    builder: StateGraph[Any, Any, Any, Any] = copy.copy(graph.builder)
    ids, is_agent = _MessageIds(graph, seed), AGENT_MARK in builder.nodes
    classes = tuple(builder.schemas)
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


class _MessageIds:
    """`add_messages` gives a random id to a message with none. A recorded update may name it, so it must not vary."""

    def __init__(self, graph: Graph, seed: uuid.UUID) -> None:
        self.seed = seed
        self._channels = [name for name, it in graph.channels.items() if getattr(it, "operator", None) is add_messages]

    def fill(self, update: Any, place: str) -> Any:
        if isinstance(update, list) and any(isinstance(each, Command) for each in update):
            return [self.fill(each, f"{place}.{at}") for at, each in enumerate(update)]
        if isinstance(update, Command):
            return dataclasses.replace(update, update=self.fill(update.update, place))
        if not isinstance(update, dict):
            return update
        named = (
            name for name in self._channels if isinstance(update.get(name), list | tuple | str | dict | BaseMessage)
        )
        return update | {name: self._with_ids(update[name], f"{place} {name}") for name in named}

    def _with_ids(self, given: Any, place: str) -> list[BaseMessage]:
        messages = convert_to_messages(given if isinstance(given, list) else [given])
        return [
            each if each.id else each.model_copy(update={"id": str(uuid.uuid5(self.seed, f"{place} {at}"))})
            for at, each in enumerate(messages)
        ]


class _Recorded(Runnable[Any, Any]):
    def __init__(self, name: str, inner: Any, classes: tuple[type, ...]) -> None:
        self.name: str = name
        self._inner = inner
        self._classes = (*_langchain_values.CLASSES, *classes)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **given: Any) -> Any:
        raise NotImplementedError("A durable graph is run with ainvoke.")

    def _session(self, config: RunnableConfig) -> tuple[_agents.Session, _agents.Session]:
        """That of the graph, and one for this task of it."""
        session, metadata = _agents.current_session(), config["metadata"]
        assert session
        path = [str(part) for part in metadata["langgraph_path"][1:] if type(part) is int]
        return session, session.child(" ".join([self.name, str(metadata["langgraph_step"]), *path]))

    async def _run_step(self, outer: _agents.Session, step: Any, input: Any, config: RunnableConfig) -> Any:
        session = _agents.current_session()
        assert session
        speaker = _langchain_calls.Speaker(self.name, outer.prefix, is_first=self.name not in outer.speakers)
        body: Callable[[], Any] = lambda: self._inner.ainvoke(input, config)  # noqa: E731
        result = await _langchain_calls.run_step(session, step, _plain(input), body, speaker)
        outer.speakers.add(self.name)
        return result


class _Router(_Recorded):
    """A conditional edge may ask a model which way to go."""

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **given: Any) -> Any:
        assert config
        outer, own = self._session(config)
        effect = outer.effects.get(self.name, "none")
        with own.entered():
            if effect == "embedded":
                return await self._inner.ainvoke(input, config)
            step = _agents.make_step(self.name, effect, None, classes=self._classes)
            return await self._run_step(outer, step, input, config)


class _Node(_Recorded):
    def __init__(self, name: str, inner: Any, ids: _MessageIds, classes: tuple[type, ...], is_of_agent: bool) -> None:
        super().__init__(name, inner, classes)
        self._ids = ids
        self._effect = "once"
        # The middleware makes steps of an agent's model calls and tool calls.
        self._is_recorded_inside = is_of_agent and name in ("model", "tools")
        if isinstance(inner, CompiledStateGraph):
            self._inner, self._effect = _adapt(inner, ids.seed), "embedded"
        elif is_of_agent:
            self._effect = "none"
        elif isinstance(inner, ToolNode):
            self._inner, self._effect = _with_steps(inner), "embedded"

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **given: Any) -> Any:
        assert config
        if self.name == AGENT_MARK:
            return None
        outer, own = self._session(config)
        _langchain_calls.STATE_CLASSES.set(self._classes[len(_langchain_values.CLASSES) :])
        answers: list[object] = []
        while True:
            var_child_runnable_config.set(answered := _with_answers(config, answers))
            try:
                with (outer if self.name == "model" and self._is_recorded_inside else own).entered():
                    return self._ids.fill(await self._run(outer, own, input, answered), own.prefix)
            except GraphInterrupt as interruption:
                # LangGraph takes null for no answer, so that is asked for again.
                if (answer := await _answer(own, interruption.args[0][0])) is not None:
                    answers.append(answer)

    async def _run(self, outer: _agents.Session, own: _agents.Session, input: Any, config: RunnableConfig) -> Any:
        if isinstance(step := getattr(self._inner, "func", None), jalon.Step):
            return await own.keyed(step.name, step(input))
        if self._is_recorded_inside or (effect := outer.effects.get(self.name, self._effect)) == "embedded":
            return await self._inner.ainvoke(input, config)
        step = _agents.make_step(self.name, effect, "max_tokens", _UPDATE_SCHEMA, self._classes)
        return await self._run_step(outer, step, input, config)


def _with_answers(config: RunnableConfig, answers: list[object]) -> RunnableConfig:
    """A config under which `interrupt` gives these answers in turn, and raises once it has none left."""
    left, own = deque(answers), config["configurable"]

    def next_answer(consume: bool = False) -> object:
        return None if not left else left.popleft() if consume else left[0]

    counter = itertools.count().__next__
    pad = dataclasses.replace(own[_SCRATCHPAD], resume=[], interrupt_counter=counter, get_null_resume=next_answer)
    return {**config, "configurable": {**own, _SCRATCHPAD: pad}}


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


async def _answer(session: _agents.Session, asked: Interrupt[Any]) -> object:
    """The human-in-the-loop middleware's interrupts are approvals, and any other is a question."""

    async def decide(number: int, action: dict[str, Any]) -> dict[str, str]:
        denial = await session.approve(str(number), action["name"], action["args"])
        return {"type": "reject", "message": denial} if denial else {"type": "approve"}

    match asked.value:
        case {"action_requests": list(actions), "review_configs": list(configs)} if all(map(_is_yes_or_no, configs)):
            return {"decisions": list(await asyncio.gather(*itertools.starmap(decide, enumerate(actions))))}
        case {"type": "tool_approval", "name": str(), "args": dict()} if _allows_yes_and_no(asked.response_schema):
            return await decide(0, asked.value)
    schema = asked.response_schema if isinstance(asked.response_schema, dict) else None
    kind = Annotated[Any, msgspec.Meta(extra_json_schema=schema)] if schema else Any
    return await session.keyed("question", jalon.ask(_plain(asked.value), kind))


def _is_yes_or_no(config: dict[str, Any]) -> bool:
    return {"approve", "reject"} <= set(config["allowed_decisions"])


def _allows_yes_and_no(schema: Any) -> bool:
    return {"approve", "reject"} <= set((schema or {}).get("discriminator", {}).get("mapping", ()))


def _plain(value: Any) -> Any:
    """JSON that is the same in a replay: no ids of messages, no order of sets, no addresses of objects."""
    match value:
        case BaseMessage():
            return _langchain_calls.prompt_of([value])[0]
        case dict():
            return {str(name): _plain(each) for name, each in value.items()}
        case list() | tuple():
            return [_plain(each) for each in value]
        case set() | frozenset():
            return sorted(map(_plain, value), key=repr)
        case Send():
            return _plain([value.node, value.arg])
    if dataclasses.is_dataclass(value) or hasattr(value, "__pydantic_fields__"):
        names = getattr(value, "__pydantic_fields__", None) or [field.name for field in dataclasses.fields(value)]
        return {name: _plain(getattr(value, name)) for name in names}
    fallback = lambda it: type(it).__name__  # noqa: E731
    return pydantic_core.to_jsonable_python(value, fallback=fallback, bytes_mode="base64", inf_nan_mode="strings")

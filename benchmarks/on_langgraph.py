"""The workloads on LangGraph, with its SQLite checkpointers and `durability="sync"`."""

import asyncio
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypedDict

import harness
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt


class Chain(TypedDict):
    i: int
    last: dict[str, Any]


class Fan(TypedDict):
    results: Annotated[list[Any], operator.add]


def options(run: int = 0, **more: Any) -> dict[str, Any]:
    return {"config": {"configurable": {"thread_id": str(run)}, "recursion_limit": 10**6, **more}, "durability": "sync"}


def work(state: Chain) -> Chain:
    return {"i": state["i"] + 1, "last": harness.result(state["i"])}


def chain(size: int, then: str = END) -> StateGraph:
    graph = StateGraph(Chain).add_node("step", work).add_edge(START, "step")
    return graph.add_conditional_edges("step", lambda state: "step" if state["i"] < size else then)


def gated(size: int) -> StateGraph:
    def gate(state: Chain) -> Chain:
        interrupt("go on")
        return work(state)

    return chain(size, "gate").add_node("gate", gate).add_edge("gate", END)


@contextmanager
def opened(db: Path) -> Iterator[SqliteSaver]:
    with SqliteSaver.from_conn_string(str(db)) as saver:
        saver.setup()
        harness.check_durability(saver.conn)
        yield saver


def sequence(db: Path, size: int) -> harness.Measures:
    with opened(db) as saver:
        graph = chain(size).compile(saver)
        started = harness.now()
        assert graph.invoke({"i": 0}, **options())["i"] == size
        return harness.since(started)


def many_runs(db: Path, size: int) -> harness.Measures:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async def step(state: Chain) -> Chain:
        return work(state)

    async def route(state: Chain) -> str:
        return "step" if state["i"] < harness.STEPS_PER_RUN else END

    async def main() -> harness.Measures:
        async with AsyncSqliteSaver.from_conn_string(str(db)) as saver:
            await saver.setup()
            graph = StateGraph(Chain).add_node("step", step).add_edge(START, "step")
            compiled = graph.add_conditional_edges("step", route).compile(saver)
            started = harness.now()
            done = await asyncio.gather(*(compiled.ainvoke({"i": 0}, **options(run)) for run in range(size)))
            assert sum(state["i"] for state in done) == size * harness.STEPS_PER_RUN
            return harness.since(started)

    return asyncio.run(main())


def fan_out(db: Path, size: int) -> harness.Measures:
    """On threads, which is its quicker way."""
    graph = StateGraph(Fan).add_node("branch", lambda number: {"results": [harness.result(number)]})
    graph.add_edge("branch", END).add_conditional_edges(START, lambda _: [Send("branch", n) for n in range(size)])
    with opened(db) as saver:
        compiled = graph.compile(saver)
        started = harness.now()
        done = compiled.invoke({"results": []}, **options(max_concurrency=harness.CONCURRENCY))
        assert len(done["results"]) == size
        return harness.since(started)


def park_machine(db: Path, size: int) -> harness.Measures:
    with opened(db) as saver:
        assert "__interrupt__" in gated(size).compile(saver).invoke({"i": 0}, **options())
    return {}


def resume_machine(db: Path, size: int) -> harness.Measures:
    started = harness.now()
    with opened(db) as saver:
        assert gated(size).compile(saver).invoke(Command(resume=True), **options())["i"] == size + 1
        return harness.since(started)


def growing_machine(db: Path, size: int) -> harness.Measures:
    """In its delta channel, which stores changes rather than states."""
    from langgraph.channels import DeltaChannel

    channel = DeltaChannel(lambda messages, writes: messages + [each for write in writes for each in write])
    graph = StateGraph(TypedDict("Talk", {"messages": Annotated[list, channel]}))
    graph.add_node("turn", lambda state: {"messages": [harness.message(len(state["messages"]))]})
    graph.add_edge(START, "turn").add_conditional_edges("turn", lambda s: "turn" if len(s["messages"]) < size else END)
    with opened(db) as saver:
        assert len(graph.compile(saver).invoke({"messages": []}, **options())["messages"]) == size
    return harness.disk_bytes(db)


if __name__ == "__main__":
    harness.main(globals())

"""Durable LangGraph graphs: `await run(graph, input)`, with the graph unchanged."""

from typing import Any, cast

import jalon

try:
    from langgraph.graph import StateGraph
    from langgraph.graph.state import CompiledStateGraph

    from jalon.integrations import _agents, _graphs
except ImportError as error:
    raise ImportError(
        f"jalon.integrations.langgraph needs the langchain extra ({error}). "
        "Install it with: pip install 'jalon[langchain]'"
    ) from None

__all__ = ["run"]


def run(
    graph: StateGraph[Any, Any, Any, Any] | _graphs.Graph,
    input: Any,
    *,
    effects: _agents.Effects | None = None,
    stream: bool = False,
    **options: Any,
) -> jalon.Call[Any]:
    """Return a durable call of `graph.compile().ainvoke(input, **options)`, for a workflow to await.

    In the graph, `interrupt(value)` opens a Jalon question.

    Args:
        graph: A `StateGraph`, compiled or not.
        effects: Effects by the name of a node, or of a tool in a `ToolNode`. Any other's effect is `"once"`.
        stream: Send the models' text to the run's stream.
    """
    if not isinstance(graph, StateGraph | CompiledStateGraph):
        raise jalon.InvalidInput(f"run takes a LangGraph StateGraph, not {graph!r:.80}.")
    compiled = graph.compile() if isinstance(graph, StateGraph) else graph
    return cast(jalon.Call[Any], _graphs.start(compiled, input, effects, stream, options))

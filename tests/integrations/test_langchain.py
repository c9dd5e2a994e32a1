"""LangChain's agents, and LangGraph's graphs."""

import dataclasses
import enum
import operator
import sys
import uuid
from typing import Annotated, NamedTuple, TypedDict

import pytest
from langchain.agents import create_agent, middleware
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel, Field
from support import mcp_server
from support.frameworks import LangChain, LangGraph, as_langchain_tools, chat_model, workflow_of
from support.model_server import call, error, reply

import jalon
from jalon.integrations import langchain
from jalon.integrations.langgraph import run
from jalon.testing import Script, crash_sweep

REFUND = reply(call("refund", {"amount": 120}))


class Verdict(BaseModel):
    amount: int


@dataclasses.dataclass
class Order:
    id: str


class State(TypedDict, total=False):
    found: Annotated[list[Order], operator.add]
    said: str


class Mood(enum.StrEnum):
    GLAD = "glad"


class Span(NamedTuple):
    start: int
    end: int


class Busy(Exception):
    pass


@pytest.fixture
def refund(world):
    def refund(amount: int) -> str:
        world.mark(amount)
        return "refunded"

    return refund


def then_asks(make_call):
    """A resume replays the whole run. `seen` gets its result each time."""
    seen = []

    @jalon.workflow
    async def flow() -> None:
        seen.append(await make_call())
        await jalon.approve("the end")

    return flow(), seen


async def twice(world, make_call):
    flow, seen = then_asks(make_call)
    first = await world.run(flow)
    assert first.state == "waiting", first.error
    await world.approve(first.requests[0].id)
    assert (await world.resume()).state == "done"
    assert seen[0] == seen[1]
    return seen[0]


@pytest.mark.parametrize("answer", [reply(call("Verdict", {"amount": 3})), '{"amount": 3}'], ids=["tool", "native"])
async def test_structured_output(world, model, answer):
    from langchain.agents.structured_output import ProviderStrategy, ToolStrategy

    model.script = [answer]
    agent = LangChain(
        model.url, response_format=(ProviderStrategy if isinstance(answer, str) else ToolStrategy)(Verdict)
    )
    result = await twice(world, lambda: agent.call("Go."))
    assert (result["structured_response"], len(model.requests)) == (Verdict(amount=3), 1)


async def test_retries_of_a_middleware_go_by_the_errors_class(world, model):
    import openai

    retry = middleware.ModelRetryMiddleware(retry_on=(openai.RateLimitError,), initial_delay=0, on_failure="error")
    model.script = lambda _: error(429, "Slow down.") if len(model.requests) == 1 else "Done."
    agent = LangChain(model.url, middleware=[retry])
    assert (agent.text(await twice(world, lambda: agent.call("Go."))), len(model.requests)) == ("Done.", 2)


async def test_a_summary_that_a_middleware_asks_for_is_paid_once(world, model, refund):
    summary = middleware.SummarizationMiddleware(chat_model(model.url), trigger=("messages", 3), keep=("messages", 2))
    answers = iter([REFUND, "A summary.", "Done."])
    model.script = lambda _: next(answers)
    agent = LangChain(model.url, [refund], middleware=[summary])
    result = await twice(world, lambda: agent.call("Go."))
    assert ("A summary." in result["messages"][0].content, len(model.requests)) == (True, 3)
    assert (await world.inspect()).tokens == 45


async def test_a_model_call_outside_any_step_is_refused(world, model):
    @middleware.wrap_model_call
    async def consults(request, handler):
        await chat_model(model.url).ainvoke("Which tools?")
        return await handler(request)

    run = await world.run(workflow_of(LangChain(model.url, middleware=[consults])))
    assert ("put Durable before that one" in run.error, model.requests) == (True, [])


async def test_approvals_asked_call_by_call_let_the_other_calls_go_on(world, model, refund):
    def lookup(order: str) -> str:
        world.mark(order)
        return "found"

    asks = middleware.HumanInTheLoopMiddleware({"refund": True}, interrupt_mode="per_call")
    model.script = [reply(call("refund", {"amount": 120}), call("lookup", {"order": "17"})), "Done."]
    run = await world.run(workflow_of(LangChain(model.url, [refund, lookup], middleware=[asks])))
    assert ([request.kind for request in run.requests], world.effects) == (["approval"], ["17"])
    await world.approve("r1")
    assert ((await world.resume()).result, world.effects) == ("Done.", ["17", "120"])


@pytest.mark.parametrize("kind", [LangChain, LangGraph])
async def test_a_real_mcp_servers_tool_is_called_once(world, model, tmp_path, kind):
    from fastmcp.client.transports import StdioTransport
    from langchain.mcp import MCPAdapter

    model.script = [reply(call("append", {"line": "one"})), "Done."]
    async with MCPAdapter(
        StdioTransport(sys.executable, [mcp_server.__file__], cwd=str(tmp_path), keep_alive=False)
    ) as it:
        agent = kind(model.url, [tool for tool in await it.list_tools() if tool.name == "append"])
        result = await twice(world, lambda: agent.call("Go."))
    assert (agent.text(result), (tmp_path / "appended").read_text()) == ("Done.", "one\n")


async def test_an_agent_is_a_node_and_its_tool_hands_over_to_another(world, model):
    def transfer() -> Command:
        said = [AIMessage("Over to billing."), ToolMessage("ok", tool_call_id="call_transfer")]
        return Command(goto="billing", graph=Command.PARENT, update={"messages": said[:1]})

    def billing(state: MessagesState):
        world.mark("billed")
        return {"messages": [("ai", "Billed.")]}

    model.script = [reply(call("transfer"))]
    triage = create_agent(chat_model(model.url), as_langchain_tools([transfer]), middleware=[langchain.Durable()])
    graph = StateGraph(MessagesState).add_node("triage", triage).add_node(billing).add_edge(START, "triage")
    result = await twice(world, lambda: run(graph, {"messages": "Go."}))
    assert [each.content for each in result["messages"]] == ["Go.", "Over to billing.", "Billed."]
    assert (world.effects, len(model.requests)) == (["billed"], 1)


def fanning_out(mark):
    async def lookup(order: Order):
        mark(order.id)
        return {"found": [order]}

    def ask(state: State):
        return {"said": interrupt("Who?") + interrupt({"orders": len(state["found"])})}

    def pay(state: State):
        mark("paid")
        return Command(goto=END, update={"found": [Order("receipt")]})

    graph = StateGraph(State).add_node("lookup", lookup, input_schema=Order).add_node(ask).add_node(pay)
    graph.add_conditional_edges(START, lambda _: [Send("lookup", Order(id)) for id in "ab"])
    return graph.add_edge("lookup", "ask").add_edge("ask", "pay")


async def test_each_interrupt_is_a_question_and_the_state_keeps_its_classes(world):
    flow, seen = then_asks(lambda: run(fanning_out(world.mark), {}))
    assert [request.subject for request in (await world.run(flow)).requests] == ["Who?"]
    await world.reply("r1", "Ada, ")
    assert [request.subject for request in (await world.resume()).requests] == [{"orders": 2}]
    await world.reply("r2", "yes")
    await world.resume()
    assert seen == [{"found": [Order("a"), Order("b"), Order("receipt")], "said": "Ada, yes"}]
    assert sorted(world.effects) == ["a", "b", "paid"]


@pytest.mark.chaos
async def test_the_crash_sweep_passes_on_a_graph():
    @jalon.workflow
    async def flow() -> list[Order]:
        return (await run(fanning_out(lambda it: jalon.current().resources.append(it)), {}))["found"]

    report = await crash_sweep(
        flow(),
        script=Script(reply=lambda _: "yes"),
        setup=list,
        check=lambda ran, marks: (len(ran.result), sorted(marks)) == (3, ["a", "b", "paid"]),
        crash_recovery=False,
    )
    assert not report.uncompared


async def test_a_nodes_tuples_and_enums_stay_what_they_are(world):
    update = {"said": [Mood.GLAD, ("a", 1), Span(1, 2), {"b", "a"}, Verdict(amount=1)]}
    graph = StateGraph(State).add_node("a", lambda _: update).add_edge(START, "a")
    assert repr((await twice(world, lambda: run(graph, {})))["said"][:3]) == repr(update["said"][:3])


async def test_a_node_that_was_cut_short_takes_a_plain_update(world):
    def pay(state: State):
        world.crash_once("paid")

    flow, seen = then_asks(lambda: run(StateGraph(State).add_node(pay).add_edge(START, "pay"), {"said": "hello"}))
    await world.crash(flow)
    await world.resume()
    with pytest.raises(jalon.Refused, match="doesn't fit"):
        await world.resolve("r1", applied="paid")
    await world.resolve("r1", applied={"said": "paid"})
    await world.resume()
    assert (seen[0]["said"], world.effects) == ("paid", ["paid"])


async def test_subgraphs_retry_policies_and_steps_as_nodes(world):
    def flaky(state: State):
        world.mark("tried")
        if len(world.effects) == 1:
            raise Busy
        return {"said": "inner"}

    @jalon.step(effect="idempotent")
    def outer(state: State) -> State:
        world.mark("outer")
        return {"said": state["said"] + ", outer"}

    retry = RetryPolicy(initial_interval=0, jitter=False, retry_on=Busy)
    inner = StateGraph(State).add_node(flaky, retry_policy=retry).add_edge(START, "flaky").compile()
    graph = StateGraph(State).add_node("inner", inner).add_node("outer", outer)
    graph.add_edge(START, "inner").add_edge("inner", "outer")
    assert (await twice(world, lambda: run(graph, {})))["said"] == "inner, outer"
    assert world.effects == ["tried", "tried", "outer"]


async def test_a_message_can_be_removed_by_its_id_in_a_replay_too(world):
    graph = StateGraph(MessagesState).add_node("add", lambda _: {"messages": [("ai", "one"), ("ai", "two")]})
    graph.add_node("trim", lambda state: {"messages": [RemoveMessage(it.id) for it in state["messages"][:2]]})
    graph.add_edge(START, "add").add_edge("add", "trim")
    result = await twice(world, lambda: run(graph, {"messages": [{"role": "user", "content": "Go."}]}))
    assert [each.content for each in result["messages"]] == ["two"]


@pytest.mark.parametrize("kind", [LangChain, LangGraph])
async def test_the_ids_of_a_tools_messages_are_the_same_in_a_replay(world, model, refund, kind):
    model.script = [REFUND, "All done."]
    result = await twice(world, lambda: kind(model.url, [refund]).call("Go."))
    assert len({each.id for each in result["messages"]}) == 4


async def test_a_tools_artifact_may_hold_documents_and_the_classes_that_it_names(world, model):
    @tool(response_format="content_and_artifact")
    def search() -> tuple[str, list[Verdict]]:
        """Search."""
        return "found", [Document("text", metadata={"page": 1}), Verdict(amount=1)]

    model.script = [reply(call("search", {})), "All done."]
    result = await twice(world, lambda: LangChain(model.url, [search]).call("Go."))
    assert result["messages"][2].artifact == [Document("text", metadata={"page": 1}), Verdict(amount=1)]


async def test_a_default_that_is_made_anew_for_each_node_is_no_divergence(world):
    class Ticket(BaseModel):
        said: str = ""
        id: uuid.UUID = Field(default_factory=uuid.uuid4)

    graph = StateGraph(Ticket).add_node("a", lambda _: {"said": "a"}).add_edge(START, "a")
    assert await twice(world, lambda: run(graph, {"said": ""})) == {"said": "a"}


async def test_what_could_not_be_kept_is_refused(world, model):
    graph = StateGraph(State).add_node("a", lambda _: {}).add_edge(START, "a")
    refused = {
        "has a checkpointer": graph.compile(checkpointer=BaseCheckpointSaver()),
        "Use interrupt() in a node": graph.compile(interrupt_before=["a"]),
    }
    async with world.engine() as engine:
        for advice, compiled in refused.items():
            assert advice in (await engine.run(then_asks(lambda it=compiled: run(it, {}))[0])).error
    with pytest.raises(jalon.InvalidInput, match=r"middleware=\[Durable\(\)\]"):
        langchain.run(create_agent(chat_model(model.url)), {"messages": "Go."})

"""LangGraph runs the code around an interrupt again. No finished step repeats, and an answer stays with its value."""

import asyncio
from typing import TypedDict

import pytest
from langchain.agents.middleware import wrap_tool_call
from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from support.frameworks import LangChain, LangGraph, workflow_of
from support.model_server import call, reply

import jalon
from jalon.integrations.langgraph import run


class State(TypedDict, total=False):
    said: str


def graph_of(*nodes):
    return StateGraph(State).add_sequence(nodes).add_edge(START, nodes[0].__name__)


def flow_of(node, effect):
    @jalon.workflow
    async def flow() -> str:
        return (await run(graph_of(node), {}, effects={"node": effect}))["said"]

    return flow()


async def answered(world, waiting, *answers):
    for answer in answers:
        assert len(waiting.requests) == 1, waiting.error
        await world.reply(waiting.requests[0].id, answer)
        waiting = await world.resume()
    return waiting


def ask(state):
    return {"said": interrupt("Who?")}


@pytest.fixture
def pay(world):
    def pay(state):
        world.mark("paid")
        return {"said": "paid"}

    return pay


async def test_an_answer_is_not_given_to_another_value(world):
    amounts = iter([10, 9999, 9999])

    def node(state):
        amount = next(amounts)
        if interrupt({"pay": amount}) == "yes":
            world.mark(amount)
        return {"said": "asked"}

    again = await answered(world, await world.run(flow_of(node, "once")), "yes")
    assert ([each.subject for each in again.requests], world.effects) == ([{"pay": 9999}], [])
    assert ((await answered(world, again, "no")).result, world.effects) == ("asked", [])


async def test_one_question_may_be_asked_until_its_answer_will_do(world):
    def node(state):
        while not (age := interrupt("Age?")).isdigit():
            pass
        return {"said": age}

    assert (await answered(world, await world.run(flow_of(node, "once")), "old", "older", "90")).result == "90"


@pytest.mark.parametrize("shape", ["in the graph", "after the graph", "after a task"])
async def test_an_interrupt_that_would_repeat_a_graph_or_a_task_is_refused(world, pay, shape):
    inner = graph_of(*([pay, ask] if shape == "in the graph" else [pay])).compile()

    def node(state):
        task(pay)(state).result() if shape == "after a task" else inner.invoke(state)
        return ask(state)

    assert 'effects={"node": "embedded"}' in (await world.run(flow_of(node, "once"))).error
    assert ((await world.resume()).state, world.effects) == ("error", ["paid"])


async def test_a_graph_in_a_node_with_no_effect_gets_its_answer(world):
    def node(state):
        return graph_of(ask).compile().invoke(state)

    assert (await answered(world, await world.run(flow_of(node, "none")), "Ada")).result == "Ada"


async def test_the_graphs_and_tasks_of_an_embedded_node_run_once(world, pay):
    @task
    async def confirm(who):
        return f"{who} {interrupt('Sure?')}"

    async def node(state):
        task(pay)(state)
        first = await run(graph_of(pay, ask), state)
        return {"said": f"{await confirm(first['said'])} {interrupt('And?')}"}

    done = await answered(world, await world.run(flow_of(node, "embedded")), "Ada", "is", "sure")
    assert (done.result, world.effects) == ("Ada is sure", ["paid", "paid"])


async def test_the_task_of_a_sync_embedded_node_runs_once(world, pay):
    def node(state):
        return {"said": f"{task(pay)(state).result()['said']} {interrupt('Who?')}"}

    done = await answered(world, await world.run(flow_of(node, "embedded")), "Ada")
    assert (done.result, world.effects) == ("paid Ada", ["paid"])


async def test_a_graph_that_an_embedded_node_calls_without_run_is_refused(world, pay):
    async def node(state):
        return await graph_of(pay).compile().ainvoke(state)

    assert "await run(" in (await world.run(flow_of(node, "embedded"))).error
    assert world.effects == []


async def test_the_tools_of_one_node_each_get_their_own_answer_and_a_finished_one_is_not_run_again(world, model):
    def send() -> str:
        world.mark("sent")
        return "sent"

    async def refund(amount: int) -> str:
        await asyncio.sleep(0)
        return f"{amount} {interrupt('Sure?')}"

    calls = [call("send", {}, id="a"), call("refund", {"amount": 1}, id="b"), call("refund", {"amount": 2}, id="c")]
    model.script = [reply(*calls), "All done."]
    first, second = (await world.run(workflow_of(LangGraph(model.url, [send, refund])))).requests
    await world.reply(second.id, "no")
    await world.resume()
    await world.reply(first.id, "yes")
    assert ((await world.resume()).result, world.effects) == ("All done.", ["sent"])
    assert model.tool_results == ["sent", "1 yes", "2 no"]


async def test_a_middleware_that_asks_after_a_tool_does_not_run_it_again(world, model):
    def send() -> str:
        world.mark("sent")
        return "sent"

    @wrap_tool_call
    async def review(request, handler):
        result = await handler(request)
        return result.model_copy(update={"content": interrupt(result.content)})

    model.script = [reply(call("send", {})), "All done."]
    waiting = await world.run(workflow_of(LangChain(model.url, [send], middleware=[review])))
    assert ((await answered(world, waiting, "checked")).result, world.effects) == ("All done.", ["sent"])
    assert model.tool_results == ["checked"]

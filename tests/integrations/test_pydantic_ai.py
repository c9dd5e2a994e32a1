import asyncio
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ApprovalRequired, BinaryContent, ModelRetry, RunContext
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset
from support import mcp_server
from support.frameworks import PydanticAI, workflow_of
from support.model_server import call, error, reply

import jalon
from jalon.integrations.pydantic_ai import Durable, run


class Verdict(BaseModel):
    amount: int


def then_asks(agent, prompt="Go.", **options):
    """A resume replays the agent's whole run."""

    @jalon.workflow
    async def flow() -> str:
        result = await run(agent, prompt, **options)
        await jalon.approve("the end")
        return repr(result.output)

    return flow()


async def replayed(world, flow):
    first = await world.run(flow)
    assert first.state == "waiting", first.error
    await world.approve(first.requests[0].id)
    return (await world.resume()).result


async def test_structured_output_and_the_frameworks_retries(world, model):
    def lookup(order: int) -> str:
        world.mark(order)
        raise ModelRetry("No such order.")

    model.script = [
        reply(call("lookup", {"order": "not a number"})),
        reply(call("lookup", {"order": 5})),
        reply(call("final_result", {"amount": 3})),
    ]
    agent = PydanticAI(model.url, [lookup], output_type=Verdict, retries=3).agent
    assert await replayed(world, then_asks(agent)) == "Verdict(amount=3)"
    assert (world.effects, len(model.requests), "No such order." in model.tool_results[-1]) == (["5"], 3, True)


async def test_a_fallback_takes_over_from_a_model_that_fails_and_a_replay_calls_neither(world, model):
    from pydantic_ai.capabilities import ModelFallback

    spare = PydanticAI(model.url).agent.model
    main = PydanticAI(model.url).agent.model
    agent = Agent(main, capabilities=[ModelFallback(spare), Durable(models={"spare": spare})])
    model.script = lambda _: error(503, "Down.") if len(model.requests) == 1 else "From the spare."
    assert (await replayed(world, then_asks(agent)), len(model.requests)) == ("'From the spare.'", 2)


async def test_a_tool_may_ask_for_approval_itself(world, model):
    def refund(ctx: RunContext, amount: int) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"why": "It is large."})
        world.mark(amount)
        return "refunded"

    model.script = [reply(call("refund", {"amount": 120})), "Done."]
    [request] = (await world.run(workflow_of(PydanticAI(model.url, [refund])))).requests
    assert request.subject == {"tool": "refund", "arguments": {"amount": 120}, "metadata": {"why": "It is large."}}
    await world.approve("r1")
    assert ((await world.resume()).result, world.effects) == ("Done.", ["120"])


@pytest.mark.chaos
async def test_a_real_mcp_server_is_called_once_and_not_started_for_a_replay(world, model, tmp_path):
    from fastmcp.client.transports import StdioTransport

    transport = StdioTransport(sys.executable, [mcp_server.__file__], cwd=str(tmp_path), keep_alive=False)
    agent = PydanticAI(model.url, toolsets=[MCPToolset(transport, id="files")]).agent
    model.script = [reply(call("append", {"line": "one"})), "Done."]
    await world.run(then_asks(agent))
    transport.command = "no such program"
    await world.approve("r1")
    assert ((await world.resume()).result, Path(tmp_path, "appended").read_text()) == ("'Done.'", "one\n")


async def test_tools_that_could_not_be_recorded_are_refused(world, model):
    class Own(AbstractToolset):
        id = "own"

        async def get_tools(self, ctx):
            return {}

        async def call_tool(self, *_): ...

    async with world.engine() as engine:
        own = await engine.run(then_asks(PydanticAI(model.url, toolsets=[Own()]).agent))
        late = await engine.run(then_asks(PydanticAI(model.url).agent, toolsets=[FunctionToolset([len_of])]))
    assert ("can't be recorded" in own.error, "cannot be added at runtime" in late.error) == (True, True)
    assert not model.requests
    with pytest.raises(jalon.InvalidInput, match=r"capabilities=\[Durable\(\)\]"):
        run(Agent("test"), "Go.")
    with pytest.raises(jalon.InvalidInput, match="one of: none, idempotent, once, embedded"):
        Durable(effects={"lookup": "never"})


def len_of(text: str) -> int:
    return len(text)


async def test_a_step_can_be_given_the_messages_of_a_run(world, model):
    @jalon.step
    def save(messages: bytes) -> None:
        world.mark("saved")

    @jalon.workflow
    async def flow() -> str:
        await save((await PydanticAI(model.url, [lookup]).call("Go.")).all_messages_json())
        await jalon.approve("the end")
        return "saved"

    def lookup() -> str:
        return "found"

    model.script = [reply(call("lookup", {})), "All done."]
    assert (await replayed(world, flow()), world.effects) == ("saved", ["saved"])


async def test_an_agent_without_the_capability_is_counted_in_a_tool_and_refused_outside_one(world, model):
    plain, seen = Agent(PydanticAI(model.url).agent.model, name="plain"), []

    async def delegate(ctx: RunContext) -> str:
        return (await plain.run("Help.", usage=ctx.usage)).output

    @jalon.workflow
    async def flow() -> None:
        seen.append((await PydanticAI(model.url, [delegate]).call("Go.")).usage.requests)
        await jalon.approve("go on")
        await plain.run("Help.")

    model.script = lambda request: reply(call("delegate", {})) if request.tool_names and not request.turn else "Done."
    assert (await world.run(flow())).tokens == 45
    await world.approve("r1")
    assert "plain was called outside any step" in (await world.resume()).error
    assert (seen, len(model.requests)) == ([3, 3], 3)


async def test_a_once_tool_that_the_framework_times_out_is_a_doubt(world, model):
    async def refund() -> str:
        await asyncio.Event().wait()

    model.script = [reply(call("refund", {})), "All done."]
    [doubt] = (await world.run(workflow_of(PydanticAI(model.url, [refund], tool_timeout=0.01)))).requests
    assert (doubt.kind, len(model.requests)) == ("doubt", 1)


async def test_a_tool_may_return_an_image(world, model):
    def draw() -> BinaryContent:
        world.mark("drawn")
        return BinaryContent(b"\x89PNG", media_type="image/png")

    model.script = [reply(call("draw", {})), "All done."]
    assert await replayed(world, then_asks(PydanticAI(model.url, [draw]).agent)) == "'All done.'"
    assert world.effects == ["drawn"]

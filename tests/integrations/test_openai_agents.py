import json
import sys

import pytest
from pydantic import BaseModel
from support import mcp_server
from support.frameworks import OpenAIAgents, workflow_of
from support.model_server import Response, call, error, reply

import jalon

REFUND = reply(call("refund", {"amount": 120}))


class Verdict(BaseModel):
    amount: int


@pytest.fixture
def agents():
    import agents

    return agents


@pytest.fixture
def refund(world):
    def refund(amount: int) -> Verdict:
        world.mark(amount)
        return Verdict(amount=amount)

    return refund


def by_instructions(scripts):
    return lambda request: scripts[request.messages[0]["content"]][request.turn]


async def approved(world, flow):
    first = await world.run(flow)
    assert len(first.requests) == 1, first.error
    await world.approve("r1")
    return await world.resume()


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_a_handoff_leads_to_an_approval_and_structured_output(world, model, agents, refund, is_wrapped):
    billing = OpenAIAgents(
        model.url, [refund], asks=["refund"], instructions="Bill.", name="billing", output_type=Verdict
    )
    triage = OpenAIAgents(model.url, handoffs=[agents.handoff(billing.agent) if is_wrapped else billing.agent])
    billing.agent.handoffs.append(triage.agent)
    model.script = [reply(call("transfer_to_billing")), REFUND, '{"amount": 120}']

    @jalon.workflow
    async def flow() -> Verdict:
        result = await triage.call("Go.")
        assert result.last_agent is billing.agent
        return result.final_output

    assert (await approved(world, flow())).result == Verdict(amount=120)
    assert (world.effects, len(model.requests), model.tool_results[-1]) == (["120"], 3, "amount=120")


@pytest.mark.parametrize("options", [{}, {"on_stream": id}], ids=["plain", "streamed"])
async def test_an_agent_as_a_tool_and_a_guardrails_agent_are_recorded_unasked(world, model, agents, refund, options):
    cashier = OpenAIAgents(model.url, [refund], asks=["refund"], instructions="Pay.", name="cashier").agent
    judge = OpenAIAgents(model.url, instructions="Judge.", name="judge").agent

    @agents.input_guardrail
    async def is_polite(context, agent, prompt):
        verdict = (await agents.Runner.run(judge, prompt)).final_output
        return agents.GuardrailFunctionOutput(verdict, verdict != "fine")

    helper = OpenAIAgents(model.url, [cashier.as_tool("cashier", "Pays.", **options)], input_guardrails=[is_polite])
    asking = reply(call("cashier", {"input": "Pay."}))
    model.script = by_instructions({"Help.": [asking, "Done."], "Pay.": [REFUND, "Paid."], "Judge.": ["fine"]})
    run = await approved(world, workflow_of(helper))
    assert (run.result, world.effects, len(model.requests), run.tokens) == ("Done.", ["120"], 5, 75)


async def test_a_tools_error_is_a_failed_step_and_reaches_the_model_as_it_does_without_jalon(world, model):
    def refund(amount: int) -> str:
        raise ValueError("No such card.")

    model.script = [REFUND, "Done."]
    helper = OpenAIAgents(model.url, [refund])
    await helper.plainly("Go.")
    without = model.tool_results
    assert ((await world.run(workflow_of(helper))).result, model.tool_results) == ("Done.", without)
    assert any("refund failed: ValueError" in event.what for event in await world.logs())


async def test_the_sdks_retry_policy_sees_the_models_error(world, model, agents, refund):
    backoff = {"initial_delay": 0, "jitter": False}
    retry = agents.ModelRetrySettings(max_retries=1, backoff=backoff, policy=agents.retry_policies.http_status([503]))
    helper = OpenAIAgents(model.url, [refund], asks=["refund"], model_settings=agents.ModelSettings(retry=retry))
    model.script = lambda request: error(503, "Down.") if len(model.requests) == 1 else [REFUND, "Done."][request.turn]
    assert ((await approved(world, workflow_of(helper))).result, len(model.requests)) == ("Done.", 3)


async def test_a_session_is_read_as_it_was_and_added_to_once(world, model, agents, refund, tmp_path):
    memory = agents.SQLiteSession("customer", tmp_path / "memory.db")
    model.script = [REFUND, "Done."]
    run = await approved(world, workflow_of(OpenAIAgents(model.url, [refund], asks=["refund"]), session=memory))
    kinds = [item.get("role") or item["type"] for item in await memory.get_items()]
    assert (run.result, kinds) == ("Done.", ["user", "function_call", "function_call_output", "assistant"])


async def test_a_model_given_by_name_speaks_the_responses_protocol(world, model, agents, refund, monkeypatch):
    from jalon.integrations.openai_agents import run

    monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
    asking = {"type": "function_call", "call_id": "c1", "name": "refund", "arguments": json.dumps({"amount": 120})}
    text = [{"type": "output_text", "text": "Done.", "annotations": []}]
    outputs = [
        [thought, asking],
        [{"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": text}],
    ]
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    model.script = lambda _: Response({"id": f"r{len(model.requests)}", "output": outputs.pop(0), "usage": usage})
    agent = agents.Agent("helper", model="gpt-4o-mini", tools=[agents.function_tool(refund, needs_approval=True)])

    @jalon.workflow
    async def flow() -> str:
        return (await run(agent, "Go.")).final_output

    ended = await approved(world, flow())
    assert (ended.result, ended.tokens, ended.cost > 0, world.effects) == ("Done.", 30, True, ["120"])
    assert thought in model.requests[1].body["input"]


@pytest.mark.chaos
async def test_a_real_mcp_servers_tool_is_approved_and_called_once(world, model, tmp_path):
    from agents.mcp import MCPServerStdio

    model.script = [reply(call("append", {"line": "one"})), "Done."]
    command = {"command": sys.executable, "args": [mcp_server.__file__], "cwd": tmp_path}
    async with MCPServerStdio(command, require_approval="always", client_session_timeout_seconds=30) as server:
        run = await approved(world, workflow_of(OpenAIAgents(model.url, mcp_servers=[server])))
        assert (await world.replay()).verdict == "identical"
    assert (run.result, (tmp_path / "appended").read_text(), len(model.requests)) == ("Done.", "one\n", 2)


async def test_a_tool_that_could_not_be_recorded_is_refused(world, model, agents):
    helper = OpenAIAgents(model.url)
    helper.agent.tools.append(agents.LocalShellTool(executor=lambda request: ""))
    assert "LocalShellTool can't be recorded" in (await world.run(workflow_of(helper))).error
    assert not model.requests

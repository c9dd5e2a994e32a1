"""What holds for the agents of all four frameworks."""

import asyncio
import dataclasses
import json
import os
import sqlite3
import threading
from contextlib import closing

import pytest
from support.frameworks import FRAMEWORKS, LangChain, LangGraph, OpenAIAgents, PydanticAI, workflow_of
from support.model_server import call, error, reply
from support.world import until

import jalon
from jalon.testing import Script, crash_sweep

LOOKUPS = reply(call("lookup", {"order": "slow"}, id="c1"), call("lookup", {"order": "fast"}, id="c2"))
# Longer than the excerpt that a model call's step shows.
LONG_PROMPT = "Refund order 17. " * 20
REFUND = reply(call("refund", {"amount": 120}))


@pytest.fixture(params=FRAMEWORKS.values(), ids=FRAMEWORKS)
def kind(request):
    return request.param


@dataclasses.dataclass
class Receipt:
    number: int


@pytest.fixture
def tools(world):
    async def lookup(order: str) -> str:
        world.mark(f"lookup {order}")
        return f"found {order}"

    def refund(amount: int) -> str:
        world.mark(f"refund {amount}")
        return "refunded"

    return lookup, refund


@pytest.fixture
def helper(kind, model, tools):
    model.script = [LOOKUPS, REFUND, "All done."]
    return lambda **options: kind(model.url, tools, **{"effects": {"lookup": "none"}, "asks": ["refund"]} | options)


async def answer(world, kind, denial=None):
    if kind is LangGraph:
        return await world.reply("r1", denial or "yes")
    return await world.approve("r1", deny=bool(denial), comment=denial)


async def test_an_approval_shows_the_call_and_each_model_call_is_paid_once_counted_and_shown(
    world, kind, model, helper, tmp_path
):
    run = await world.run(workflow_of(helper()))
    assert [request.subject for request in run.requests] == [{"tool": "refund", "arguments": {"amount": 120}}]
    assert (run.is_owned, sorted(world.effects)) == (False, ["lookup fast", "lookup slow"])
    assert (await world.resume()).state == "waiting"
    await answer(world, kind)
    run = await world.resume()
    assert (run.result, world.effects[2:], len(model.requests)) == ("All done.", ["refund 120"], 3)
    # At 0.15 and 0.60 for a million.
    assert (run.tokens, run.cost) == (45, pytest.approx(3 * (10 * 0.15 + 5 * 0.6) / 1e6))
    assert ((await world.replay()).verdict, len(model.requests), len(world.effects)) == ("identical", 3, 3)

    await world.export(tmp_path / "bundle")
    trace = json.loads((tmp_path / "bundle/traces/helper.json").read_text())
    assert [(each["role"], each.get("text")) for each in trace["messages"]] == [
        *(("system", "Help."), ("user", "Refund order 17."), ("assistant", None)),
        *(("tool", "found slow"), ("tool", "found fast"), ("assistant", None)),
        *(("tool", "refunded"), ("assistant", "All done.")),
    ]
    assert trace["messages"][5]["tool_calls"] == [{"id": "call_refund", "name": "refund", "arguments": {"amount": 120}}]
    assert trace["usage"] == {"input_tokens": 30, "output_tokens": 15}


async def test_a_denials_comment_reaches_the_model(world, kind, model, helper):
    await world.run(workflow_of(helper()))
    await answer(world, kind, "Too much.")
    assert (await world.resume()).result == "All done."
    assert ("Too much." in model.tool_results[-1], len(world.effects)) == (True, 2)


@pytest.mark.parametrize("change", [{"prompt": f"{LONG_PROMPT} No, 18."}, {"instructions": "Be brief."}])
async def test_a_changed_prompt_diverges_before_the_approved_effect(world, kind, model, helper, change):
    if kind is LangGraph and "instructions" in change:
        change = {"name": "renamed"}
    now = {}

    @jalon.workflow
    async def flow() -> str:
        agent = helper(**{name: value for name, value in now.items() if name != "prompt"})
        return agent.text(await agent.call(now.get("prompt", LONG_PROMPT)))

    await world.run(flow())
    await answer(world, kind)
    now = change
    assert ((await world.resume()).reason, len(world.effects), len(model.requests)) == ("diverged", 2, 2)
    now = {}
    assert (await world.resume()).result == "All done."


async def test_a_tool_that_was_cut_short_is_asked_about_and_takes_its_plain_result(world, kind, model):
    async def refund(amount: int) -> Receipt:
        world.crash_once("refund")

    model.script = [REFUND, "All done."]
    await world.crash(workflow_of(kind(model.url, [refund])))
    [doubt] = (await world.resume()).requests
    assert (doubt.subject["step"], doubt.subject["input"]) == ("refund", {"arguments": {"amount": 120}})
    with pytest.raises(jalon.Refused, match="'seven' is not of type 'integer'"):
        await world.resolve("r1", applied={"number": "seven"})
    await world.resolve("r1", applied={"number": 77})
    assert ((await world.resume()).result, world.effects) == ("All done.", ["refund"])
    assert "77" in model.tool_results[-1]


async def test_a_tool_that_does_not_know_its_outcome_opens_a_doubt(world, kind, model):
    async def refund(amount: int) -> str:
        raise jalon.OutcomeUnknown("The bank hung up.")

    model.script = [REFUND, "All done."]
    [doubt] = (await world.run(workflow_of(kind(model.url, [refund])))).requests
    assert (doubt.kind, len(model.requests)) == ("doubt", 1)


async def test_a_step_given_as_a_tool_keeps_its_retries_reconcile_and_limiter(world, kind, model):
    @jalon.step(retries=jalon.Retry(1, wait=0), limiter=jalon.Limiter("bank of tools", concurrency=1))
    async def refund(amount: int) -> str:
        if not world.effects:
            world.mark("busy")
            raise jalon.NotApplied
        world.crash_once(f"refund {amount}")

    @refund.reconcile
    async def look(amount: int) -> str:
        return "was refunded"

    model.script = [REFUND, "All done."]
    await world.crash(workflow_of(kind(model.url, [refund])))
    assert ((await world.resume()).result, world.effects) == ("All done.", ["busy", "refund 120"])
    assert model.tool_results == ["was refunded"]
    async with world.engine() as engine:
        assert [each.name for each in await engine.limiters()] == ["bank of tools"]


async def test_streamed_text_goes_to_the_runs_stream_once(world, kind, model, helper):
    await world.run(workflow_of(helper(), stream=True))
    await answer(world, kind)
    run = await world.resume()
    assert (run.result, run.tokens, len(model.requests)) == ("All done.", 45, 3)
    async with world.engine() as engine:
        assert [chunk["value"] async for chunk in engine.stream("run")] == ["All", " ", "done."]


async def test_a_models_error_keeps_its_class_and_a_resume_tries_that_call_again(world, kind, model, helper):
    agent, seen = helper(asks=()), []
    model.script[1] = error(429, "Slow down.", {"Retry-After": "7"})

    @jalon.workflow
    async def flow() -> str:
        try:
            return agent.text(await agent.call("Refund order 17."))
        except Exception as failure:
            seen.append(failure)
            raise

    with pytest.raises(Exception, match="Slow down") as plain:
        await agent.plainly("Refund order 17.")
    assert (await world.run(flow())).reason == "failed"
    await world.replay()
    assert [(type(each), each.status_code) for each in seen] == [(type(plain.value), 429)] * 2
    headers = getattr(seen[-1], "response", seen[-1]).headers
    assert headers["retry-after"] == "7"
    model.script[1], paid = REFUND, len(model.requests)
    assert ((await world.resume()).result, len(model.requests)) == ("All done.", paid + 2)
    with closing(sqlite3.connect(world.db)) as db:
        assert "secret-key" not in "".join(db.iterdump())


async def test_a_sub_agent_in_an_embedded_tool_has_steps_and_approvals_of_its_own(world, kind, model, tools):
    cashier = kind(model.url, tools, asks=["refund"], instructions="Pay.", name="cashier")

    async def delegate(task: str) -> str:
        return cashier.text(await cashier.call(task))

    def script(request):
        if request.messages[0]["content"] == "Pay.":
            task = request.messages[1]["content"]
            return [REFUND if task == "pay" else reply(call("lookup", {"order": task})), f"{task} done"][request.turn]
        return [reply(*(call("delegate", {"task": it}, id=it) for it in ("pay", "look"))), "All done."][request.turn]

    model.script = script
    run = await world.run(workflow_of(kind(model.url, [delegate], effects={"delegate": "embedded"})))
    assert (len(run.requests), world.effects, len(model.requests)) == (1, ["lookup look"], 4)
    await answer(world, kind)
    run = await world.resume()
    assert (run.result, world.effects[1:], len(model.requests), run.tokens) == ("All done.", ["refund 120"], 6, 90)
    assert model.tool_results == ["pay done", "look done"]


async def test_a_sub_agent_in_an_ordinary_tool_is_part_of_that_step_and_its_tokens_count(world, kind, model):
    writer = kind(model.url, instructions="Write.", name="writer")

    async def delegate(task: str) -> str:
        return await writer.plainly(task)

    outer = [reply(call("delegate", {"task": "a poem"})), "All done."]
    model.script = lambda request: "Roses." if request.messages[0]["content"] == "Write." else outer[request.turn]
    run = await world.run(workflow_of(kind(model.url, [delegate])))
    assert (run.result, run.tokens, model.tool_results) == ("All done.", 45, ["Roses."])


async def test_calls_that_share_an_id_both_run(world, kind, model, tools):
    model.script = [reply(*(call("lookup", {"order": order}, id="same") for order in "ab")), "All done."]
    agent = kind(model.url, tools)
    try:
        await agent.plainly("Look.")
    except Exception as refusal:
        assert type(refusal).__name__ in (await world.run(workflow_of(agent))).error
    else:
        assert ((await world.run(workflow_of(agent))).result, len(world.effects)) == ("All done.", 4)


@pytest.mark.parametrize(
    ("limit", "requests"), [({"max_tokens": 20}, 2), ({"max_cost": 1e-6}, 1), ({"max_tool_calls": 2}, 2)]
)
async def test_budgets_hold_and_can_be_raised(world, model, helper, limit, requests):
    run = await world.run(workflow_of(helper(asks=())), limits=jalon.Limits(**limit))
    assert (run.reason, len(model.requests)) == ("budget", requests)
    run = await world.resume(limits=jalon.Limits(**dict.fromkeys(limit, 1000)))
    assert (run.result, len(model.requests), len(world.effects)) == ("All done.", 3, 3)


async def test_a_fork_pays_only_for_what_comes_after_its_point(world, model, helper):
    await world.run(workflow_of(helper(asks=())))
    async with world.engine() as engine:
        place = next(place for place in await engine.checkpoints("run") if "refund done" in place.text)
        fork = await engine.fork("run", at=place.seq)
        assert (await engine.resume(fork.id)).result == "All done."
    assert (len(model.requests), len(world.effects)) == (4, 3)


async def test_a_cancellation_withdraws_the_request(world, helper):
    await world.run(workflow_of(helper()))
    run = await world.cancel()
    assert (run.reason, run.requests, len(world.effects)) == ("cancelled", [], 2)


async def test_outside_a_workflow_the_agent_runs_as_before_and_inside_one_it_must_go_through_run(
    world, kind, model, helper
):
    agent = helper(asks=())
    assert agent.text(await agent.call("Refund order 17.")) == await agent.plainly("Refund order 17.") == "All done."
    assert len(world.effects) == 6

    @jalon.workflow
    async def flow() -> str:
        return await agent.plainly("Refund order 17.")

    # Nothing of Jalon's is in a plain graph.
    if kind is not LangGraph:
        assert "await run(agent" in (await world.run(flow())).error
        assert len(model.requests) == 6


@pytest.mark.parametrize("kind", [PydanticAI, OpenAIAgents, LangChain])
async def test_outside_a_workflow_a_step_given_as_a_tool_is_its_plain_function(world, kind, model):
    @jalon.step
    def refund(amount: int) -> str:
        world.mark(amount)
        return "refunded"

    agent, model.script = kind(model.url, [refund]), [REFUND, "All done."]
    assert (agent.text(await agent.call("Go.")), model.tool_results) == ("All done.", ["refunded"])
    assert len(world.effects) == 1


@pytest.mark.chaos
@pytest.mark.timeout(600)  # A sweep takes over a minute of CPU, and twice as long on a busy machine.
async def test_the_crash_sweep_passes(kind, model):
    async def lookup(order: str) -> str:
        return order

    async def refund(amount: int) -> str:
        jalon.current().resources.append(amount)
        return "refunded"

    model.script = [LOOKUPS, REFUND, "All done."]
    agent = kind(model.url, [lookup, refund], effects={"lookup": "none"}, asks=["refund"])
    report = await crash_sweep(
        workflow_of(agent),
        script=Script(approve=True, reply=["yes"]),
        setup=list,
        check=lambda run, paid: (run.result, paid) == ("All done.", [120]),
        crash_recovery=True,
    )
    assert any("at the end of refund" in point for point in report.points)
    assert not report.uncompared


@pytest.mark.parametrize("turns", [pytest.param(100, marks=pytest.mark.chaos), 10])
async def test_turns_of_a_kilobyte_add_under_ten_each_however_many_came_before(tmp_path, kind, model, turns):
    async def lookup(order: str) -> str:
        return os.urandom(250).hex()

    async def size_after(count):
        def script(request):
            calls = [call("lookup", {"order": "17"}, id=f"c{request.turn}")] * (request.turn < count)
            return reply(*calls, text=os.urandom(250).hex())

        model.script = script
        options = {"PydanticAI": {"usage_limits": UsageLimits(request_limit=None)}, "OpenAIAgents": {"max_turns": 999}}
        async with jalon.Engine(db := tmp_path / f"{count}.db") as engine:
            run = await engine.run(workflow_of(kind(model.url, [lookup]), **options.get(kind.__name__, {})))
        assert run.state == "done", run.error
        return db.stat().st_size

    from pydantic_ai import UsageLimits

    empty, half, whole = [await size_after(count) for count in (0, turns // 2, turns)]
    print(kind.__name__, empty, half, whole)
    assert whole - (empty if turns < 100 else 0) < 10_000 * turns
    assert whole - half < 1.3 * (half - empty)


async def test_a_stop_in_a_model_call_resumes(world, model, helper):
    released, script = threading.Event(), [LOOKUPS, REFUND, "All done."]
    agent = helper(asks=())
    model.script = lambda request: (request.turn != 1 or released.wait(30)) and script[request.turn]
    async with world.engine() as engine:
        running = asyncio.create_task(engine.run(workflow_of(agent), id="run"))
        await until(lambda: len(model.requests) == 2)
        await engine.stop("run")
        assert (await running).reason == "stopped"
    released.set()
    assert ((await world.resume()).result, len(world.effects)) == ("All done.", 3)

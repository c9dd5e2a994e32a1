"""Decision providers: Python, Node and a model."""

import json
import shutil

import pytest
from support.model_server import ModelServer, call, reply
from support.programs import TOKEN

SOURCE = """
    tool Double
        description "Doubles."
        takes n as Int
        gives Int
    tool Other
        gives Int
    agent Clerk
        takes n as Int
        gives Int
        responsibility "Double it."
        uses Double
    strategy Main
        gives Int
        uses Clerk
        do
            Clerk
                with n as 4
                into result
            give result
"""
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")


@pytest.fixture(autouse=True)
def _program(shop):
    shop.source(SOURCE)
    shop.handlers("def double(n):\n    mark(f'double {n}')\n    return 2 * n")
    shop.bind("Double")


async def test_an_agent_goes_through_its_modes_and_resumes_after_a_review(shop, world):
    shop.provider("""
        def decide(request):
            seen = request["observations"]
            mark(f"{request['step_index']} {request['mode']} {len(request.get('capabilities', []))}")
            if request["mode"] == "finalization":
                return answer(seen[-1]["value"])
            if request["mode"] == "summary":
                return {"action": "request_capabilities"}
            if not seen:
                return {"action": "request_human_review", "reason": "May I?"}
            return {"target_ref": request["capability_refs"][0], "arguments": request["inputs"]}
    """)
    assert (await world.run(shop.call(max_agent_steps=2))).requests[0].subject["reason"] == "May I?"
    await world.approve("r1")
    assert (await world.resume()).result == 8
    steps = ["1 summary 0", "1 capabilities 1", "2 summary 0", "2 capabilities 1", "double 4", "3 finalization 0"]
    assert world.effects == steps


@pytest.mark.parametrize(
    ("given", "code"),
    [
        ({"target_ref": "tool:t/Other", "arguments": {}}, "AgentCapabilityNotAllowed"),
        ({"target_ref": "tool:t/Double", "arguments": {"n": "4"}}, "AgentArgumentsInvalid"),
        ({"action": "answer_directly", "result": 1.5}, "AgentResultInvalid"),
        ({"action": "cannot_complete"}, "AgentDecisionInvalid"),
        ([], "AgentDecisionInvalid"),
    ],
)
async def test_a_bad_reply_does_nothing_and_is_asked_for_again_on_resume(shop, world, given, code):
    shop.write("reply.json", json.dumps(given))
    shop.provider("def decide(request):\n    return json.load(open('reply.json'))")
    assert code in (await world.run(shop.call())).error
    shop.write("reply.json", '{"action": "answer_directly", "result": 1}')
    assert ((await world.resume()).result, world.effects) == (1, [])


async def test_an_agent_that_never_answers_ends_after_eight_steps(shop, world):
    shop.provider("""
        def decide(request):
            last = request["mode"] == "finalization"
            return {"action": "cannot_complete"} if last else {"target_ref": "tool:t/Double", "arguments": {"n": 1}}
    """)
    assert "AgentStepLimitExceeded" in (await world.run(shop.call())).error
    assert len(world.effects) == 8


async def test_with_no_provider_an_agent_calls_its_one_capability(shop, world):
    assert (await world.run(shop.call())).result == 8


@needs_node
async def test_one_node_process_serves_a_run_and_has_no_secret(shop, world, monkeypatch):
    shop.secret(monkeypatch)
    source = f"""
        let calls = 0;
        export async function decideAgentCapability(request) {{
            console.log("not a reply");
            if (Object.values(process.env).includes("{TOKEN}")) throw new Error("leak");
            if (++calls === 1) return {{ target_ref: "tool:t/Double", arguments: request.inputs }};
            return {{ action: "answer_directly", result: request.observations[0].value + calls }};
        }}
    """
    shop.provider(source, "provider.mjs")
    assert (await world.run(shop.call())).result == 10


@needs_node
@pytest.mark.parametrize(
    ("source", "problem"),
    [("export const decide = () => process.exit(7)", "exited with 7"), ("export const x = 1", "must export")],
)
async def test_a_node_provider_that_fails_says_why(shop, world, source, problem):
    shop.provider(source, "provider.mjs")
    run = await world.run(shop.call())
    assert "AgentDecisionProviderFailed" in run.error
    assert problem in run.error


async def test_a_model_calls_tools_and_is_told_of_a_result_that_does_not_fit(shop, world, monkeypatch):
    answers = [reply(call("Double", {"n": 4})), reply(text="eight"), reply(text="```json\n8\n```")]
    with ModelServer(lambda request: answers[request.turn], models=("small",)) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        run = await world.run(shop.call(model="small"))
    assert (run.result, world.effects) == (8, ["double 4"])
    assert run.tokens
    told = [message["content"] for message in server.requests[-1].messages]
    assert "8" in told
    assert "AgentResultInvalid" in told[-1]

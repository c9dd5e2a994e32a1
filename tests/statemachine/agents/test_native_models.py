"""Anthropic's, Gemini's and OpenAI's Responses protocols, against local servers written from the providers' docs."""

import json

import pytest
from support.model_server import ModelServer, Response, reply
from support.team import launch

from jalon.statemachine import connections
from jalon.testing import Engine

KEY = "sk-native-0123456789"
COMMAND = {"command": "env"}


class Anthropic:
    model, variables, unfinished = (
        "anthropic:claude-sonnet-4-5",
        ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
        "new_reason",
    )

    def answer(self, request, text=None, ending=None):
        blocks = [{"type": "text", "text": text}]
        if text is None:
            use = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": COMMAND}
            blocks = [{"type": "thinking", "thinking": "Hm.", "signature": "c2lnbg=="}, use]
        usage = {"input_tokens": 100, "output_tokens": 10, "cache_read_input_tokens": 900}
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-sonnet-4-5", "usage": usage}
        end = {"stop_reason": ending or ("end_turn" if text else "tool_use")}
        if not request.body.get("stream"):
            return Response(message | end | {"content": blocks})
        events = [{"type": "message_start", "message": message | {"content": []}}]
        for index, block in enumerate(blocks):
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events.append({"type": "content_block_stop", "index": index})
        events += [{"type": "message_delta", "delta": end, "usage": usage}, {"type": "message_stop"}]
        body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        return Response(body, headers={"Content-Type": "text/event-stream"})

    def check(self, request):
        thinking, use = request.body["messages"][1]["content"]
        assert (thinking["signature"], use["input"]) == ("c2lnbg==", COMMAND)
        assert request.headers["authorization"] == f"Bearer {KEY}" and "cache_control" in json.dumps(request.body)


class Google:
    model, variables, unfinished = "google:gemini-3-pro-preview", ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"), "OTHER"

    def answer(self, request, text=None, ending=None):
        use = {"functionCall": {"name": "Bash", "args": COMMAND}, "thoughtSignature": "c2lnbg=="}
        content = {"role": "model", "parts": [{"text": text} if text else use]}
        usage = {"promptTokenCount": 1000, "cachedContentTokenCount": 900, "candidatesTokenCount": 10}
        return Response(
            {"candidates": [{"content": content, "finishReason": ending or "STOP"}], "usageMetadata": usage}
        )

    def check(self, request):
        [use] = request.body["contents"][1]["parts"]
        assert (use["thoughtSignature"], use["functionCall"]["args"]) == ("c2lnbg==", COMMAND)
        assert request.headers["x-goog-api-key"] == KEY


class Responses:
    model, variables, unfinished = "openai-responses:gpt-5", ("OPENAI_BASE_URL", "OPENAI_API_KEY"), "incomplete"

    def answer(self, request, text=None, ending=None):
        said = {"type": "output_text", "text": text, "annotations": []}
        output = [{"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [said]}]
        if text is None:
            use = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "Bash"}
            thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2lnbg=="}
            output = [thought, use | {"arguments": json.dumps(COMMAND)}]
        usage = {"input_tokens": 1000, "output_tokens": 10, "input_tokens_details": {"cached_tokens": 900}}
        usage |= {"total_tokens": 1010, "output_tokens_details": {"reasoning_tokens": 0}}
        whole = {"id": "resp_1", "object": "response", "created_at": 1, "model": "gpt-5", "output": output}
        return Response(whole | {"status": ending or "completed", "usage": usage})

    def check(self, request):
        by_type = {item.get("type"): item for item in request.body["input"]}
        assert by_type["reasoning"]["encrypted_content"] == "c2lnbg=="
        assert by_type["function_call"]["call_id"] == by_type["function_call_output"]["call_id"] == "call_1"
        assert request.path == "/v1/responses" and request.headers["authorization"] == f"Bearer {KEY}"


# Each SDK takes a second or more to import.
pytestmark = [pytest.mark.chaos, pytest.mark.filterwarnings("ignore:Model .* is deprecated")]


@pytest.fixture(params=[Anthropic, Google, Responses])
def service(request, monkeypatch):
    """Its `answers` are used up in order. A tuple holds the arguments of `answer`."""
    made = request.param()
    monkeypatch.setattr(connections, "KEYS_IN_USE", set())

    def answer(asked):
        coming = made.answers.pop(0)
        return made.answer(asked, *coming) if isinstance(coming, tuple) else coming

    with ModelServer(answer) as made.server:
        for name, value in zip(made.variables, (made.server.url, KEY), strict=True):
            monkeypatch.setenv(name, value)
        yield made


async def test_a_tool_call_makes_the_round_trip_across_a_restart_with_its_signature(world, team, service):
    service.answers = [(), ("End.",)]
    await world.run(team.call(model=service.model, model_options={"own": {"field": 1}}))
    connections.KEYS_IN_USE.clear()
    await world.approve("r1")
    run = await world.resume()
    assert (run.result, run.tokens, run.unpriced) == ("End.", 2020, []) and run.cost > 0
    last = service.server.requests[-1]
    service.check(last)
    assert last.body["own"] == {"field": 1} and json.dumps(last.body).count("I am Main.") == 1
    assert "PATH=" in str(last.body) and service.variables[1] not in str(last.body)
    assert b'"cache_read_tokens":900' in b"".join(bytes(getattr(it.entry, "result", b"")) for it in await world.logs())


async def test_an_outage_is_waited_out_by_jalon_alone_and_an_unfinished_reply_is_no_answer(team, service):
    busy = Response({"error": {"code": 429, "message": f"Slow down, {KEY}"}}, 429, {"Retry-After": "600"})
    service.answers = [busy, ("Half", service.unfinished), ("End.",)]
    async with Engine() as engine:
        [wait] = (await engine.run(team.call(model=service.model), id="run")).waiting_for
        assert "Slow down, [redacted]" in wait["why"]
        await engine.advance("9m")
        assert len(service.server.requests) == 1
        await engine.advance("2m")
        assert (await engine.inspect("run")).result == "End."


async def test_an_error_inside_a_200_is_that_error(world, team, service):
    service.answers = [Response({"error": {"code": 402, "message": "Pay up."}})]
    assert "out of credit" in (await world.run(team.call(model=service.model))).error


@pytest.mark.parametrize("service", [Google], indirect=True)
async def test_options_stay_with_their_protocol(world, team, service):
    team.in_order(Main=[Response({"error": "Unknown field"}, 400)])
    service.answers = [("End.",), ("More.",)]
    assert "NAME=null" in (await world.run(team.call(model_options={"seed": 1}))).error
    await world.change_model(service.model)
    assert (await world.inspect()).to_json()["model"] == service.model
    assert (await world.resume()).result == "End." and "seed" not in service.server.requests[-1].body
    async with world.engine() as engine:
        assert (await engine.resume(await engine.tell("run", "More."))).result == "More."
    assert "seed" not in service.server.requests[-1].body


@pytest.mark.parametrize("service", [Google], indirect=True)
async def test_the_settings_options_miss_a_sub_agent_of_another_protocol(world, team, service):
    team.settings(modelOptions={"seed": 1})
    team.agent("own", model=service.model, modelOptions={"cachedContent": "c"})
    team.script, service.answers = {"Main": [reply(launch("own")), "End."]}, [("Done.",)]
    assert (await world.run(team.call(permission_mode="allow"))).result == "End."
    [sent] = service.server.requests
    assert (team.server.requests[-1].body["seed"], sent.body["cachedContent"], "seed" in sent.body) == (1, "c", False)


async def test_a_conversation_goes_on_with_a_model_of_another_protocol(world, team, service):
    service.answers = [(), Response({"error": {"code": 401, "message": "No."}}, 401), ("End.",)]
    await world.run(team.call(model=service.model, permission_mode="allow"))
    assert "AccessDenied" in (await world.inspect()).error
    await world.change_model(f"{service.model}-next")
    assert (await world.resume()).result == "End." and "c2lnbg" not in str(service.server.requests[-1].body)

"""OTLP, against a loopback receiver."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from support.team import use

import jalon

PARTLY = ExportTraceServiceResponse(partial_success={"rejected_spans": 1, "error_message": "too old"})
REPLIES = {
    "/v1/traces": (200, {}, b""),
    "/partly": (200, {"Content-Type": "application/x-protobuf"}, PARTLY.SerializeToString()),
    "/page": (200, {"Content-Type": "text/html; charset=utf-8"}, b"<!doctype html>"),
    "/moved": (302, {"Location": "/v1/traces"}, b""),
}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = ExportTraceServiceRequest.FromString(body := self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.spans += [
            span for each in sent.resource_spans for scope in each.scope_spans for span in scope.spans
        ]
        self.reply()

    def reply(self):
        status, headers, body = REPLIES.get(self.path, (404, {}, b""))
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    do_GET = reply

    def log_message(self, *_):
        pass


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.spans, server.bodies, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def facts(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def test_a_killed_run_is_one_trace_with_its_own_times_and_none_of_its_values(project, collector):
    project.write("""
        @jalon.step(effect="none")
        def look(text: str) -> str:
            probe.die_once()
            return text

        @jalon.workflow
        async def child() -> None:
            await jalon.approve(await look("confidential"))

        @jalon.workflow
        async def main() -> None:
            await child()
    """)
    project.run(code=-9)
    project.resume(code=3)
    sent = project.json("export", "run", "--otlp", collector.url)
    main, child, *leaves = collector.spans
    assert [(span.name, facts(span)["jalon.outcome"]) for span in leaves] == [
        ("look", "cut short"),
        ("look", "done"),
        ("approval r1", "open"),
    ]
    assert sent == {"id": "run", "traceId": main.trace_id.hex(), "spans": 5}
    assert {span.trace_id for span in collector.spans} == {main.trace_id}
    assert [span.parent_span_id for span in collector.spans] == [b"", main.span_id, *[child.span_id] * 3]
    assert [event.name for event in main.events] == ["crash", "resume", "park"]
    first_entry = project.jalon("logs", "run", "--json").stdout.splitlines()[0]
    assert main.start_time_unix_nano == 1000 * json.loads(first_entry)["entry"]["at"]
    assert b"confidential" not in collector.bodies[0]


async def test_a_long_run_goes_in_pieces_and_again_with_the_same_ids(world, collector, monkeypatch):
    @jalon.step(effect="none")
    async def divide(number: int) -> float:
        return 1 / number

    @jalon.workflow
    async def main() -> None:
        await jalon.parallel(divide, list(range(300)), errors="collect")

    await world.run(main())
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    for _ in range(2):
        assert (await world.export_trace(collector.url)).spans == 601
    ids = [span.span_id for span in collector.spans]
    assert len(collector.bodies) == 4 and ids[:601] == ids[601:] and len(set(ids)) == 601
    assert ["ZeroDivisionError" in span.status.message for span in collector.spans[:601] if span.status.code] == [
        True
    ] * 2


def genai(span):
    return {name.removeprefix("gen_ai."): value for name, value in facts(span).items() if name.startswith("gen_ai.")}


def outline(collector):
    return [(span.name, span.kind == span.SPAN_KIND_CLIENT) for span in collector.spans if genai(span)]


def calls(collector):
    return [span for span in collector.spans if span.kind == span.SPAN_KIND_CLIENT]


async def test_an_agents_calls_follow_the_genai_conventions(world, team, collector):
    team.script = {"Main": [use("Glob", pattern="*.py"), "Confidential."]}
    team.permissions(allow=["Glob"])
    run = await world.run(team.call())
    await world.export_trace(collector.url)
    chat = (f"chat {genai(collector.spans[0])['request.model']}", True)
    assert outline(collector) == [("invoke_agent Main", False), chat, ("execute_tool Glob", False), chat]
    known = [genai(span) for span in calls(collector)]
    assert {(each["operation.name"], each["provider.name"], each["agent.name"]) for each in known} == {
        ("chat", "openai", "Main")
    }
    assert sum(value for each in known for name, value in each.items() if "usage" in name) == run.tokens > 0
    assert b"Confidential" not in collector.bodies[0]


async def test_a_reply_gives_its_provider_its_model_its_cached_tokens_and_its_cost(world, collector):
    usage = {"input_tokens": 9, "output_tokens": 2, "cache_read_tokens": 4, "cache_write_tokens": 3, "cost": 0.5}
    expected = {
        "anthropic:claude": ("chat claude", "anthropic"),
        "google:gemini": ("generate_content gemini", "gcp.gemini"),
        "openai-responses:gpt": ("chat gpt", "openai"),
        "qwen3:8b": ("chat qwen3:8b", "openai"),
    }

    @jalon.step(effect="none", counts_toward="max_provider_calls")
    async def ask(model: str) -> dict:
        return {"text": "Hello", "model": model, "usage": usage}

    @jalon.workflow
    async def main() -> None:
        for model in expected:
            await ask(model)

    await world.run(main())
    await world.export_trace(collector.url)
    assert [(span.name, genai(span)["provider.name"]) for span in calls(collector)] == list(expected.values())
    first = calls(collector)[0]
    assert (facts(first)["jalon.cost"], facts(first)["jalon.name"]) == (0.5, "ask")
    assert {name: value for name, value in genai(first).items() if "usage" in name} == {
        "usage.input_tokens": 9,
        "usage.output_tokens": 2,
        "usage.cache_read.input_tokens": 4,
        "usage.cache_write.input_tokens": 3,
        "usage.cache_creation.input_tokens": 3,
    }


@pytest.mark.parametrize("by_model", [True, False])
async def test_a_programs_decision_is_a_model_call_only_if_a_model_made_it(world, shop, collector, by_model):
    shop.source("""
        agent Clerk
            gives Text
            responsibility "Answer."
        strategy Main
            uses Clerk
            do
                Clerk
    """)
    shop.write("replies.json", '{"Clerk": ["Confidential."]}')
    if not by_model:
        shop.provider("def decide(request):\n    return answer('Confidential.')")
    call = shop.call(model="scripted:replies.json" if by_model else None)

    @jalon.workflow
    async def main() -> None:
        await call

    assert (await world.run(main())).state == "done"
    await world.export_trace(collector.url)
    assert outline(collector) == [("invoke_agent Clerk", False), *[("chat replies.json", True)] * by_model]
    assert all(genai(span).get("usage.input_tokens") != 0 for span in calls(collector))
    assert b"Confidential" not in collector.bodies[0]


async def test_each_turn_of_a_step_is_a_span_and_no_error_quotes_a_message(world, collector):
    @jalon.step(effect="none")
    async def node() -> None:
        said = [{"role": "assistant", "text": "confidential"}]
        jalon.current().record_turn("helper", said, input_tokens=3)
        jalon.current().record_turn("helper", said, input_tokens=5, model="grok", provider="xai")
        await jalon.current().spend(0.25)
        raise ValueError("It said: confidential")

    @jalon.workflow
    async def main() -> None:
        await node()

    await world.run(main())
    await world.export_trace(collector.url)
    run, step, *turns = collector.spans
    assert [(it.name, it.parent_span_id, genai(it)["usage.input_tokens"]) for it in turns] == [
        ("chat", step.span_id, 3),
        ("chat grok", step.span_id, 5),
    ]
    assert [genai(it)["provider.name"] for it in turns] == ["unknown", "x_ai"]
    assert (genai(step), facts(step)["jalon.cost"], len({span.span_id for span in collector.spans})) == ({}, 0.25, 4)
    assert {(span.status.message, facts(span)["error.type"]) for span in (run, step)} == {("ValueError", "ValueError")}
    assert b"confidential" not in collector.bodies[0]


@pytest.mark.chaos
@pytest.mark.parametrize("name", ["PydanticAI", "OpenAIAgents", "LangChain", "LangGraph"])
async def test_another_frameworks_calls_follow_the_genai_conventions(world, collector, monkeypatch, name):
    from support import frameworks
    from support.model_server import ModelServer, Response, reply

    def answer(request):
        body, headers = frameworks.in_full(request, reply(text="Confidential."))
        body["usage"]["prompt_tokens_details"] = {"cached_tokens": 2}
        return Response(body, headers=headers)

    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for variable in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.delenv(variable, raising=False)
    with ModelServer(answer) as server:
        run = await world.run(frameworks.workflow_of(getattr(frameworks, name)(server.url, [])))
    await world.export_trace(collector.url)
    [known] = map(genai, calls(collector))
    assert known["usage.input_tokens"] + known["usage.output_tokens"] == run.tokens > 0
    assert facts(collector.spans[0])["jalon.outcome"] == "done" and b"Confidential" not in collector.bodies[0]
    assert (known["provider.name"], known["usage.cache_read.input_tokens"]) == ("openai", 2)
    assert calls(collector)[0].name == f"chat {known['response.model']}"


async def test_a_refusal_or_a_bad_address_is_an_error(world, collector):
    @jalon.workflow
    async def main() -> None:
        pass

    await world.run(main())
    for path, why in {"elsewhere": "404", "partly": "too old", "page": "a web page", "moved": "redirect"}.items():
        with pytest.raises(jalon.JalonError, match=f"took 0 of 1 spans.*{why}"):
            await world.export_trace(f"{collector.url}/{path}")
    for url in ("", "localhost", "http://", "http://[", "http://127.0.0.1:port", collector.url.replace("//", "//a:b@")):
        with pytest.raises(jalon.InvalidInput, match="address"):
            await world.export_trace(url)
    assert len(collector.bodies) == 4


async def test_without_the_sdk_the_error_says_how_to_install_it(world, monkeypatch):
    monkeypatch.setitem(sys.modules, "jalon.statemachine.audit.otlp", None)
    monkeypatch.delattr("jalon.statemachine.audit.otlp", raising=False)
    with pytest.raises(jalon.InvalidInput, match=r"pip install '\.\[otel\]'"):
        await world.export_trace("http://127.0.0.1:1")

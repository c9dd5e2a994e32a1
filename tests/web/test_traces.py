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


async def test_an_agents_calls_have_the_genai_attributes(world, team, collector):
    team.script = {"Main": [use("Glob", pattern="*.py"), "Done."]}
    team.permissions(allow=["Glob"])
    run = await world.run(team.call())
    await world.export_trace(collector.url)
    known = [each for each in map(facts, collector.spans) if "gen_ai.operation.name" in each]
    assert [each["gen_ai.operation.name"] for each in known] == ["invoke_agent", "chat", "execute_tool", "chat"]
    assert sum(value for each in known for name, value in each.items() if "usage" in name) == run.tokens > 0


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

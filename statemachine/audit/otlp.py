"""A run's spans, through OpenTelemetry's SDK. No input, result or subject goes with them."""

import logging
import logging.handlers
import os
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from importlib import metadata
from typing import Any, Final

import msgspec
import requests
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from jalon.journal.errors import JalonError
from jalon.journal.format import entries as e
from jalon.providers.models.messages import Reply
from jalon.statemachine.agents.tools import TOOL_CALLS
from jalon.statemachine.audit.spans import Span
from jalon.statemachine.audit.story import Story
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.views.run import history_of

_SPANS_A_REQUEST: Final = 512
_MOST_EVENTS: Final = 1000
_NANOSECONDS: Final = 1000
_ADVICE: Final = "Check that the address is that of OTLP over HTTP (usually port 4318), then export again."


class _Ids(IdGenerator):
    """From the run and the entry, so that a second export gives the same trace."""

    def __init__(self, nonce: str) -> None:
        self._nonce = nonce
        self.seq = 0

    def generate_trace_id(self) -> int:
        return int.from_bytes(sha256(f"trace {self._nonce}".encode()).digest()[:16])

    def generate_span_id(self) -> int:
        return int.from_bytes(sha256(f"span {self._nonce} {self.seq}".encode()).digest()[:8])


def send(story: Story, endpoint: str) -> tuple[str, int]:
    """Gives the id of the trace, and its number of spans."""
    spans = _record(story)
    # The exporter gives its reasons only to its log, and reads no reply whose status is under 400.
    session, replies = requests.Session(), list[requests.Response]()
    session.hooks["response"].append(lambda reply, **_: replies.append(reply))
    exporter = OTLPSpanExporter(endpoint, session=session)
    log, complaints = logging.getLogger("opentelemetry"), logging.handlers.BufferingHandler(1000)
    log.addHandler(complaints)
    try:
        for sent in range(0, len(spans), _SPANS_A_REQUEST):
            piece = spans[sent : sent + _SPANS_A_REQUEST]
            if exporter.export(piece) is SpanExportResult.SUCCESS:
                lost, why = _lost(replies[-1], len(piece))
            else:
                told = dict.fromkeys(each.getMessage() for each in complaints.buffer[:1] + complaints.buffer[-1:])
                lost, why = len(piece), f"{' '.join(told)}\n{_ADVICE}"
            if lost:
                raise JalonError(f"The collector took {sent + len(piece) - lost:,} of {len(spans):,} spans. {why}")
    finally:
        log.removeHandler(complaints)
        exporter.shutdown()  # type: ignore[no-untyped-call]
    return trace.format_trace_id(spans[0].context.trace_id), len(spans)


def _lost(reply: requests.Response, count: int) -> tuple[int, str]:
    """How many of the spans sent were not taken, and why."""
    kind = reply.headers.get("Content-Type", "")
    if reply.request.method != "POST" or reply.status_code >= 300:
        return count, f"The address redirects to another.\n{_ADVICE}"
    if kind.startswith("text/html") and reply.content:
        return count, f"The address gives a web page.\n{_ADVICE}"
    outcome = ExportTraceServiceResponse()
    if kind.startswith("application/x-protobuf"):
        with suppress(DecodeError):
            outcome.ParseFromString(reply.content)
    return outcome.partial_success.rejected_spans, outcome.partial_success.error_message


def _record(story: Story) -> Sequence[ReadableSpan]:
    run, ids, kept = story.run, _Ids(history_of(story.run).created.nonce), InMemorySpanExporter()
    resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "jalon"})
    limits = SpanLimits(max_events=_MOST_EVENTS)
    provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False, id_generator=ids, span_limits=limits)
    provider.add_span_processor(SimpleSpanProcessor(kept))
    tracer = provider.get_tracer("jalon", metadata.version("jalon"))
    models = {machine.path: machine.about.get("model") for machine in (run.root, *run.agents)}
    made: dict[int, trace.Span] = {}
    machines: dict[str, trace.Span] = {}
    spans = [span for span in story.spans if not span.is_inline]
    for span in spans:
        ids.seq = span.seq
        parent = trace.set_span_in_context(made[span.parent.owner.seq]) if span.parent else Context()
        facts = {"jalon.run.id": run.id, **_attributes(span, models.get(span.owner.path))}
        if span.parent is None:
            facts |= {"jalon.run.name": run.name, "jalon.run.state": run.state, "jalon.run.reason": run.reason}
            facts |= {"jalon.run.head": run.head, "jalon.tokens": run.tokens or None}
        known = {name: value for name, value in facts.items() if value is not None}
        made[span.seq] = tracer.start_span(span.name, parent, attributes=known, start_time=span.start * _NANOSECONDS)
        if span.kind == "machine":
            machines[span.path] = made[span.seq]
        if error := run.error if span.parent is None else span.error:
            made[span.seq].set_status(trace.StatusCode.ERROR, error)
    for mark in story.marks:
        machines[mark.path].add_event(mark.kind, {"jalon.text": mark.text}, mark.at * _NANOSECONDS)
    for span in spans:
        made[span.seq].end((story.last_us if span.end is None else span.end) * _NANOSECONDS)
    if not kept.get_finished_spans():
        raise InvalidInput("OTEL_SDK_DISABLED is set, so no span was made. Unset it, then export again.")
    return kept.get_finished_spans()


def _attributes(span: Span, model: str | None) -> dict[str, Any]:
    facts: dict[str, Any] = {"jalon.kind": span.kind, "jalon.path": span.path, "jalon.seq": span.seq}
    facts["jalon.outcome"] = span.outcome or "open"
    match span.entry:
        case e.StepStarted() as intent:
            facts |= {"jalon.step.effect": intent.effect, "jalon.step.attempt": intent.attempt}
            if intent.counts_toward == TOOL_CALLS:
                facts |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": span.name}
            elif span.is_model_call:
                facts |= {"gen_ai.operation.name": "chat", "gen_ai.request.model": model, **_usage(span)}
        case e.RequestOpened() as opened:
            facts |= {"jalon.request.id": opened.id, "jalon.request.digest": opened.digest}
            facts["jalon.request.by"] = span.by or None
        case e.RunCreated() | e.MachineStarted() if model:
            facts |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": span.name}
    return facts | {"jalon.tokens": span.tokens or None}


def _usage(call: Span) -> dict[str, int]:
    try:
        usage = msgspec.json.decode(call.result, type=Reply).usage
    except msgspec.ValidationError:
        return {}
    return {"gen_ai.usage.input_tokens": usage.input_tokens, "gen_ai.usage.output_tokens": usage.output_tokens}

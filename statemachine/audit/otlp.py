"""A run's spans, through OpenTelemetry's SDK. No input, result or subject goes with them."""

import logging
import logging.handlers
import os
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from importlib import metadata
from typing import Any, Final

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
from jalon.statemachine.audit.genai import Conventions, Operation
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
    conventions = Conventions(story)
    made: dict[int, trace.Span] = {}
    ends: dict[int, int] = {}
    machines: dict[str, trace.Span] = {}

    def start(seq: int, during: Span, parent: Span | None, what: Operation, facts: dict[str, Any]) -> trace.Span:
        ids.seq, ends[seq] = seq, story.last_us if during.end is None else during.end
        context = trace.set_span_in_context(made[parent.seq]) if parent else Context()
        kind = trace.SpanKind.CLIENT if what.is_client else trace.SpanKind.INTERNAL
        known = _known({"jalon.run.id": run.id, **facts}) | _known(what.facts)
        made[seq] = tracer.start_span(what.name, context, kind, known, start_time=during.start * _NANOSECONDS)
        return made[seq]

    for span in (span for span in story.spans if not span.is_inline):
        facts, what = _attributes(span), conventions.operation_of(span) or Operation(span.name, {})
        if span.parent is None:
            facts |= {"jalon.run.name": run.name, "jalon.run.state": run.state, "jalon.run.reason": run.reason}
            facts |= {"jalon.run.head": run.head, "jalon.tokens": run.tokens or None}
        sent = start(span.seq, span, span.parent and span.parent.owner, what, facts)
        if span.kind == "machine":
            machines[span.path] = sent
        if error := run.error if span.parent is None else span.error:
            error_type = span.error_type or run.reason or "_OTHER"
            sent.set_attribute("error.type", error_type)
            sent.set_status(trace.StatusCode.ERROR, error_type if conventions.may_quote_messages(span) else error)
        # A turn is recorded when its step ends, so the step's times are all that is known of its own.
        for seq, call in conventions.calls_within(span):
            facts = {"jalon.kind": "turn", "jalon.path": span.path, "jalon.seq": seq, "jalon.outcome": "done"}
            start(seq, span, span, call, facts)
    for mark in story.marks:
        machines[mark.path].add_event(mark.kind, {"jalon.text": mark.text}, mark.at * _NANOSECONDS)
    for seq, sent in made.items():
        sent.end(ends[seq] * _NANOSECONDS)
    if not kept.get_finished_spans():
        raise InvalidInput("OTEL_SDK_DISABLED is set, so no span was made. Unset it, then export again.")
    return kept.get_finished_spans()


def _attributes(span: Span) -> dict[str, Any]:
    facts: dict[str, Any] = {"jalon.kind": span.kind, "jalon.name": span.name, "jalon.path": span.path}
    facts |= {"jalon.seq": span.seq, "jalon.outcome": span.outcome or "open"}
    match span.entry:
        case e.StepStarted() as intent:
            facts |= {"jalon.step.effect": intent.effect, "jalon.step.attempt": intent.attempt}
        case e.RequestOpened() as opened:
            facts |= {"jalon.request.id": opened.id, "jalon.request.digest": opened.digest}
            facts["jalon.request.by"] = span.by or None
    return facts | {"jalon.tokens": span.tokens or None, "jalon.cost": span.cost or None}


def _known(facts: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in facts.items() if value is not None}

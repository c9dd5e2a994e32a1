"""`/metrics`, in Prometheus's text format."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import Response

from jalon.journal.format.entries import State
from jalon.statemachine.audit.measures import Measures


class _Gauges(Collector):
    def __init__(self, measures: Measures) -> None:
        self._measures = measures

    def collect(self) -> Iterator[GaugeMetricFamily]:
        found = self._measures
        runs = GaugeMetricFamily("jalon_runs", "Runs in the journal.", labels=("workflow", "state"))
        # Every state is given, since an alert can't tell a missing series from a zero.
        for workflow in sorted({workflow for workflow, _ in found.runs}):
            for state in get_args(State):
                runs.add_metric((workflow, state), found.runs[workflow, state])
        yield runs
        for name, meaning, value in (
            ("oldest_ready_run_age_seconds", "The longest that a ready run has waited.", found.oldest_ready_seconds),
            (
                "oldest_open_request_age_seconds",
                "The longest that a request has been open.",
                found.oldest_request_seconds,
            ),
            ("open_requests", "Approvals, questions and doubts that wait for an answer.", found.open_requests),
            ("open_doubts", "Steps that may have taken effect, and wait for a person's word.", found.open_doubts),
        ):
            yield GaugeMetricFamily(f"jalon_{name}", meaning, value)
        waiting = GaugeMetricFamily(
            "jalon_limiter_waiting", "Steps and workflows that wait for a permit.", labels=["limiter"]
        )
        in_use = GaugeMetricFamily("jalon_limiter_permits_in_use", "Permits that are held.", labels=["limiter"])
        for limiter in found.limiters:
            waiting.add_metric([limiter.name], limiter.waiting)
            in_use.add_metric([limiter.name], limiter.in_use)
        yield from (waiting, in_use)


def respond(measures: Measures) -> Response:
    return Response(generate_latest(_Gauges(measures)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

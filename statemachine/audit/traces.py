"""Sending a run to an OpenTelemetry collector, as one trace."""

import asyncio
import dataclasses
from typing import Any
from urllib.parse import urlsplit

from jalon.common.wording import missing_extra
from jalon.statemachine.audit.places import read_whole
from jalon.statemachine.audit.story import tell_story
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.errors import InvalidInput


@dataclasses.dataclass(frozen=True)
class Sent:
    id: str
    trace_id: str
    spans: int

    def to_json(self) -> dict[str, Any]:
        return {"id": self.id, "traceId": self.trace_id, "spans": self.spans}


def _endpoint(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        is_sound = False
    # The text is not repeated: a URL may hold a password.
    if not is_sound:
        raise InvalidInput("Give a collector's HTTP address, as in http://localhost:4318.")
    if parts.username is not None:
        raise InvalidInput("Leave the credentials out of the address, and give them in OTEL_EXPORTER_OTLP_HEADERS.")
    return url if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl()


async def export(host: Host, run_id: str, url: str) -> Sent:
    endpoint = _endpoint(url)
    try:
        from jalon.statemachine.audit import otlp
    except ModuleNotFoundError as error:
        raise InvalidInput(missing_extra("Sending a trace", "otel", error)) from None
    whole = await read_whole(host, run_id)
    story = tell_story(whole.row, whole.entries, whole.inbox, host.clock.now(), None)
    return Sent(run_id, *await asyncio.to_thread(otlp.send, story, endpoint))

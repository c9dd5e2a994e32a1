"""A run's chunks as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Final

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from jalon.cli.web import reading
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.queries import Browser

# A proxy ends a connection that stays silent.
_KEEP_ALIVE_SECONDS: Final = 15


def offset_of(request: Request) -> int:
    """A browser that reconnects asks for the same address, and names the last event that it had in a header."""
    last = request.headers.get("last-event-id", "").strip()
    if last and not (last.isascii() and last.isdecimal() and len(last) <= 18):
        raise InvalidInput(f"Last-Event-ID is the offset of a chunk, not {last!r:.80}.")
    return int(last) if last else reading.number(request, "after", least=0) or 0


def respond(engine: Browser, run_id: str, after: int, is_allowed: Callable[[], Awaitable[bool]]) -> Response:
    return StreamingResponse(
        _events(engine, run_id, after, is_allowed), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"}
    )


async def _events(
    engine: Browser, run_id: str, after: int, is_allowed: Callable[[], Awaitable[bool]]
) -> AsyncIterator[bytes]:
    pages = engine.chunks(run_id, after)
    coming: asyncio.Future[Any] = asyncio.ensure_future(anext(pages, None))
    ending = asyncio.create_task(engine.draining.wait())
    try:
        while True:
            await asyncio.wait([coming, ending], timeout=_KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if ending.done() or not await is_allowed():
                # With no `end` event, so that the reader reconnects: to the next server, or to be refused.
                return
            if not coming.done():
                yield b":\n\n"
            elif page := coming.result():
                yield b"".join(b"id: %d\ndata: %b\n\n" % (it["offset"], msgspec.json.encode(it)) for it in page)
                coming = asyncio.ensure_future(anext(pages, None))
            else:
                break
    finally:
        coming.cancel()
        ending.cancel()
    # A browser can't tell the end of a response from a lost connection, and would reconnect for ever.
    run = await engine.inspect(run_id)
    yield b"event: end\ndata: %b\n\n" % msgspec.json.encode({"state": run.state, "label": run.label})

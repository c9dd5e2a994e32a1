"""What a request says: in its path, its query and its body."""

from typing import TypeVar, cast, get_args
from urllib.parse import unquote

import msgspec
from starlette.requests import Request

from jalon.cli import inputs
from jalon.cli.web.rendering import is_api
from jalon.journal.errors import Unstorable
from jalon.journal.format.entries import State
from jalon.journal.queries.listing import Filter
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.queries import Browser

T = TypeVar("T")


def _plain(text: str) -> str:
    if "\0" in text or len(text) > 1000:
        raise InvalidInput("The address has a NUL in it, or a part of over 1,000 characters.")
    return text


def part(request: Request, name: str) -> str:
    return _plain(unquote(request.path_params[name]))


def text(request: Request, name: str) -> str:
    return _plain(request.query_params.get(name, "").strip())


def number(request: Request, name: str, *, least: int = 1) -> int | None:
    if not (given := text(request, name)):
        return None
    if not (given.isascii() and given.isdecimal() and len(given) <= 9 and int(given) >= least):
        raise InvalidInput(f"`{name}` is a whole number from {least}, of up to 9 digits, not {given!r}.")
    return int(given)


async def _find(request: Request, engine: Browser, reference: str) -> str:
    return await (engine.find_whole if is_api(request) else engine.find)(reference)


async def run_id(request: Request, engine: Browser) -> str:
    return await _find(request, engine, part(request, "id").strip())


async def named_run(request: Request, engine: Browser, name: str) -> str | None:
    return await _find(request, engine, given) if (given := text(request, name)) else None


async def run_filter(request: Request, engine: Browser, *, with_rows: bool) -> Filter:
    state = text(request, "state") or None
    if state not in (None, *get_args(State)):
        raise InvalidInput(f"`state` is one of {', '.join(get_args(State))}, not {state!r}.")
    batch = await named_run(request, engine, "batch")
    tags = inputs.read_tags(request.query_params.getlist("tag"), "`tag`")
    return Filter(
        text(request, "q"), cast(State | None, state), batch or "", with_rows, text(request, "workflow"), tags
    )


async def json_body(request: Request, default: str) -> msgspec.Raw:
    """As it was written: no number is rounded."""
    try:
        given = (await request.body()).decode("utf-8-sig").strip() or default
    except UnicodeDecodeError:
        raise InvalidInput("The body is not UTF-8 text.") from None
    data = inputs.parse_json(given, "The body")
    try:
        JSON.load(data)
    except Unstorable as error:
        raise InvalidInput(f"The body could not be read back from the journal: {error}.") from None
    return data


async def body(request: Request, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(await json_body(request, "{}"), type=shape)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInput(f"The body doesn't fit: {error}.") from None

"""What a request says: in its path, its query and its body."""

import re
from typing import Final, TypeVar, cast, get_args
from urllib.parse import unquote

import msgspec
from starlette.requests import Request

from jalon.cli import inputs
from jalon.cli.web.rendering import is_api
from jalon.journal.errors import Unstorable
from jalon.journal.format.entries import State
from jalon.journal.queries.listing import Filter
from jalon.journal.queries.requests import Place, Wanted
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.queries import Browser

T = TypeVar("T")

ABSENT: Final = msgspec.Raw()
# So many fit in an address or a header of 8 KB, which is what proxies commonly allow.
MOST_PLACES: Final = 500
_PLACE: Final = re.compile(r"([0-9]{1,18})\.([0-9]{1,9})")


def plain(text: str) -> str:
    if "\0" in text or len(text) > 1000:
        raise InvalidInput("The address has a NUL in it, or a part of over 1,000 characters.")
    return text


def part(request: Request, name: str) -> str:
    return plain(unquote(request.path_params[name]))


def text(request: Request, name: str) -> str:
    return plain(request.query_params.get(name, "").strip())


def number(request: Request, name: str, *, least: int = 1) -> int | None:
    if not (given := text(request, name)):
        return None
    if not (given.isascii() and given.isdecimal() and len(given) <= 9 and int(given) >= least):
        raise InvalidInput(f"`{name}` is a whole number from {least}, of up to 9 digits, not {given!r}.")
    return int(given)


def _places_in(given: str, what: str) -> list[Place]:
    found = [_PLACE.fullmatch(part) for part in given.split(",") if part]
    if not all(found) or len(found) > MOST_PLACES:
        raise InvalidInput(f"{what} lists up to {MOST_PLACES} requests, as the Inbox's links do. Start from there.")
    return [Place(int(each[1]), int(each[2])) for each in found if each]


def places(request: Request, name: str) -> list[Place]:
    return _places_in(request.query_params.get(name, ""), f"`{name}`")


def shown_places(request: Request) -> list[Place]:
    """The requests that a page has on it, when it asks for news."""
    return _places_in(request.headers.get("jalon-shown", ""), "Jalon-Shown")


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
    named = (batch or "", with_rows, text(request, "workflow"), tags)
    return Filter(text(request, "q"), cast(State | None, state), *named, cause=text(request, "cause"))


async def request_filter(request: Request, engine: Browser) -> Wanted:
    return Wanted(await named_run(request, engine, "run"), text(request, "q"))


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

"""Access control. An answer can run a shell command, so every request passes here before any route."""

import dataclasses
import hmac
import ipaddress
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Final, NamedTuple, cast

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jalon.cli.web.rendering import has_bearer, is_api, link, render
from jalon.journal.errors import JournalError
from jalon.journal.queries.tokens import Token
from jalon.statemachine.browsing.answers import Signer
from jalon.statemachine.core.text import storable_text
from jalon.statemachine.tokens import Tokens, session_of

STATIC: Final = "/static"
SESSION: Final = "/api/session"
_NAME_CHARACTERS: Final = 200
_HEADERS: Final = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_HOST: Final = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(?::(\d{1,5}))?")


def host_name(host: str) -> str:
    """Without its port; empty if it is no host."""
    found = _HOST.fullmatch(host.lower())
    return found[1].strip("[]") if found else ""


@dataclasses.dataclass(frozen=True)
class Access:
    token: str = dataclasses.field(repr=False)
    hosts: set[str] = dataclasses.field(default_factory=set)
    takes_any_address: bool = False

    def knows(self, host: str) -> bool:
        """Only a name can be made to point here by another site, so an address needs no listing."""
        name = host_name(host)
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return bool(name) and name in {"localhost", *self.hosts}
        return address.is_loopback or self.takes_any_address or name in self.hosts


class Caller(NamedTuple):
    """`token` is None for whoever has the server's own. `is_allowed` says whether it has been removed since."""

    session: str
    token: Token | None
    is_allowed: Callable[[], Awaitable[bool]]


def caller_of(request: Request) -> Caller:
    return cast(Caller, request.scope["caller"])


def token_of(request: Request) -> Token | None:
    return caller_of(request).token


def signer_of(request: Request, claimed: str | None = None, roles: Sequence[str] = ()) -> Signer:
    """Never the server's own account, whose holder may have had no part in it."""
    if token := token_of(request):
        return Signer(token.name, token.roles, is_verified=True)
    name = storable_text((claimed or "").strip(), _NAME_CHARACTERS)
    return Signer(name or ("API" if has_bearer(request) else "dashboard"), roles, is_nameless=not name)


def cookie_name(request: Request) -> str:
    """A browser shares its cookies among ports, and two dashboards must not sign each other out."""
    found = _HOST.fullmatch(request.headers["host"].lower())
    return f"jalon-{(found and found[2]) or 0}"


def sign_in(request: Request, response: Response) -> Response:
    # Whoever forges either header only keeps their own cookie off plain HTTP.
    headers = request.headers
    is_secure = headers.get("x-forwarded-proto") == "https" or headers.get("origin", "").startswith("https:")
    session = caller_of(request).session
    response.set_cookie(cookie_name(request), session, httponly=True, samesite="strict", secure=is_secure)
    return response


def sign_out(request: Request, response: Response) -> Response:
    response.delete_cookie(cookie_name(request), httponly=True, samesite="strict")
    return response


class Guard:
    def __init__(self, app: ASGIApp, access: Access, tokens: Tokens) -> None:
        self._app = app
        self._tokens = tokens
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Routes see the path undecoded, since a run's id may hold a slash.
        scope["path"] = scope["raw_path"].decode("latin-1")
        is_static = scope["path"].startswith(f"{STATIC}/")

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(
                    _HEADERS | {"Cache-Control": "no-cache" if is_static else "no-store"}
                )
            await send(message)

        try:
            response = await self._intercept(Request(scope), is_static)
        except JournalError as error:
            response = _refuse(503, str(error))
        await (response or self._app)(scope, receive, send_guarded)

    async def _intercept(self, request: Request, is_static: bool) -> Response | None:
        """Give a refusal or a redirect, or None if the request may reach the routes."""
        headers = request.headers
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._access.knows(host):
            return _refuse(403, "This server doesn't go by that name. Start it with --allow-host NAME.")
        if origin is not None and origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}"):
            return _refuse(403, "The request comes from another site.")
        only_reads = request.method in ("GET", "HEAD")
        if is_static and only_reads:
            return None
        if only_reads and not is_api(request) and "token" in request.query_params:
            return await self._follow_link(request)
        given = headers.get("authorization", "").partition(" ")[2].strip()
        session = session_of(given) if has_bearer(request) else request.cookies.get(cookie_name(request), "")
        if not await self._admit(request, session):
            return _ask_for_token(request)
        if not (only_reads or origin or has_bearer(request)):
            return _refuse(403, "With a cookie, a request that acts needs an Origin.")
        return None if only_reads or request.scope["path"] == SESSION else refuse_if_read_only(request)

    async def _admit(self, request: Request, session: str) -> bool:
        is_own = hmac.compare_digest(session.encode(errors="replace"), session_of(self._access.token).encode())

        async def is_allowed() -> bool:
            return is_own or await self._tokens.find(session) is not None

        token = await self._tokens.find(session) if session and not is_own else None
        request.scope["caller"] = Caller(session, token, is_allowed)
        return is_own or token is not None

    async def _follow_link(self, request: Request) -> Response:
        """Trade the token for a cookie, and take it out of the address."""
        if not await self._admit(request, session_of(request.query_params["token"])):
            return _ask_for_token(request, is_wrong=True)
        # One slash, or the rest would be taken for another host.
        place = link("/" + request.scope["path"].lstrip("/\\"), request.query_params, token=None)
        return sign_in(request, RedirectResponse(place, 303))


def refuse_if_read_only(request: Request) -> Response | None:
    token = token_of(request)
    return _refuse(403, f"The token of {token.name} is read-only.") if token and token.is_read_only else None


def _refuse(status: int, why: str) -> Response:
    return JSONResponse({"error": why}, status)


def _ask_for_token(request: Request, *, is_wrong: bool = False) -> Response:
    if is_api(request) or request.method not in ("GET", "HEAD"):
        response = _refuse(401, "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`.")
    else:
        response = render("sign_in.html", 401, is_wrong=is_wrong)
    response.headers["WWW-Authenticate"] = 'Bearer realm="jalon"'
    return response

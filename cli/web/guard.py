"""Access control. An answer can run a shell command, so every request passes here before any route."""

import dataclasses
import hmac
import ipaddress
import re
from typing import Final

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jalon.cli.web.rendering import is_api, link, render

STATIC: Final = "/static"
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


def _is_same(given: str, known: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), known.encode())


@dataclasses.dataclass(frozen=True)
class Access:
    token: str = dataclasses.field(repr=False)
    hosts: set[str] = dataclasses.field(default_factory=set)
    takes_any_address: bool = False

    @property
    def session(self) -> str:
        """What the cookie holds, so that a browser's files never have the token itself."""
        return hmac.new(self.token.encode(), b"session", "sha256").hexdigest()

    def knows(self, host: str) -> bool:
        """Only a name can be made to point here by another site, so an address needs no listing."""
        name = host_name(host)
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return bool(name) and name in {"localhost", *self.hosts}
        return address.is_loopback or self.takes_any_address or name in self.hosts


def has_bearer(request: Request) -> bool:
    """Past the guard, that means that it has the token."""
    return request.headers.get("authorization", "").partition(" ")[0].lower() == "bearer"


def cookie_name(request: Request) -> str:
    """A browser shares its cookies among ports, and two dashboards must not sign each other out."""
    found = _HOST.fullmatch(request.headers["host"].lower())
    return f"jalon-{(found and found[2]) or 0}"


def sign_in(request: Request, access: Access, response: Response) -> Response:
    is_secure = request.scope["scheme"] == "https"
    response.set_cookie(cookie_name(request), access.session, httponly=True, samesite="strict", secure=is_secure)
    return response


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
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

        await (self._intercept(Request(scope), is_static) or self._app)(scope, receive, send_guarded)

    def _intercept(self, request: Request, is_static: bool) -> Response | None:
        """Give a refusal or a redirect, or None if the request may reach the routes."""
        access, headers = self._access, request.headers
        host, origin = headers.get("host", ""), headers.get("origin")
        if not access.knows(host):
            return _refuse(403, "This server doesn't go by that name. Start it with --allow-host NAME.")
        if origin is not None and origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}"):
            return _refuse(403, "The request comes from another site.")
        only_reads = request.method in ("GET", "HEAD")
        if is_static and only_reads:
            return None
        if only_reads and not is_api(request) and "token" in request.query_params:
            return self._follow_link(request)
        if has_bearer(request):
            given = headers["authorization"].partition(" ")[2]
            return None if _is_same(given.strip(), access.token) else _ask_for_token(request)
        if not _is_same(request.cookies.get(cookie_name(request), ""), access.session):
            return _ask_for_token(request)
        return None if only_reads or origin else _refuse(403, "With a cookie, a request that acts needs an Origin.")

    def _follow_link(self, request: Request) -> Response:
        """Trade the token for a cookie, and take it out of the address."""
        if not _is_same(request.query_params["token"], self._access.token):
            return _ask_for_token(request, is_wrong=True)
        # One slash, or the rest would be taken for another host.
        place = link("/" + request.scope["path"].lstrip("/\\"), request.query_params, token=None)
        return sign_in(request, self._access, RedirectResponse(place, 303))


def _refuse(status: int, why: str) -> Response:
    return JSONResponse({"error": why}, status)


def _ask_for_token(request: Request, *, is_wrong: bool = False) -> Response:
    if is_api(request) or request.method not in ("GET", "HEAD"):
        response = _refuse(401, "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`.")
    else:
        response = render("sign_in.html", 401, is_wrong=is_wrong)
    response.headers["WWW-Authenticate"] = 'Bearer realm="jalon"'
    return response

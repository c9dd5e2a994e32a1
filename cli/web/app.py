"""The routes, put together behind the guard."""

import functools
from pathlib import Path
from typing import Final
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Match, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from jalon.cli.web.api import Api
from jalon.cli.web.forms import Unfit
from jalon.cli.web.guard import SESSION, STATIC, Access, Guard, sign_in, sign_out
from jalon.cli.web.launcher import Launcher
from jalon.cli.web.offers import Offers, Served
from jalon.cli.web.pages import Pages
from jalon.cli.web.rendering import as_json, in_callers_terms, is_api, render
from jalon.cli.web.run_page import RunPage
from jalon.journal.errors import JalonError, JournalError, Unstorable
from jalon.statemachine.core.errors import InvalidInput, UnknownRun
from jalon.statemachine.engine_access import tokens_of
from jalon.statemachine.queries import Browser
from jalon.statemachine.schedules.service import UnknownSchedule
from jalon.statemachine.strategies.trigger_runs import TooManyRuns

MAX_BODY_BYTES: Final = 1 << 20
_STATUSES: Final = {
    404: (UnknownRun, UnknownSchedule),
    400: (InvalidInput, ClientDisconnect, Unstorable),
    429: (TooManyRuns,),
    503: (JournalError,),
}
_WHY: Final = {404: "There is nothing at this address.", 405: "This address doesn't take that method."}


def _explain(request: Request, error: Exception) -> Response:
    status = next((status for status, kinds in _STATUSES.items() if isinstance(error, kinds)), 409)
    why, headers = str(error), None
    if isinstance(error, HTTPException):
        status, why, headers = error.status_code, _WHY.get(error.status_code, error.detail), error.headers
    if request.method == "GET" and not is_api(request):
        response = render("problem.html", status, why=why, code=status)
    else:
        fields = {"fields": error.fields} if isinstance(error, Unfit) else {}
        response = as_json({"error": in_callers_terms(why, request)} | fields, status)
    response.headers.update(headers or {})
    return response


def _route_of(served: Served, api: Api, taken: list[BaseRoute]) -> Route:
    trigger = served.trigger
    # As clients write it, since routes see the path undecoded.
    method, path = str(trigger.method), quote(str(trigger.path), safe="/%:@!$&'()*+,;=")
    scope = {"type": "http", "method": method, "path": path}
    if any(route.matches(scope)[0] is Match.FULL for route in taken):
        raise InvalidInput(f"{trigger.name} is on {method} {trigger.path}, which is taken. Give it another path.")
    return Route(path, functools.partial(api.fire, served), methods=[method])


async def _session(request: Request) -> Response:
    return (sign_in if request.method == "POST" else sign_out)(request, as_json({}))


def make_app(engine: Browser, access: Access, launcher: Launcher, offers: Offers) -> ASGIApp:
    api = Api(engine, launcher, offers)
    routes: list[BaseRoute] = [
        *api.routes(),
        *Pages(engine, launcher).routes(),
        *RunPage(engine, launcher).routes(),
        Route(SESSION, _session, methods=["POST", "DELETE"]),
        # Resolved, since an install for development is a tree of links.
        Mount(STATIC, StaticFiles(directory=Path(__file__).resolve().with_name("static"))),
    ]
    for served in offers.triggers:
        routes.append(_route_of(served, api, routes))
    handlers = dict.fromkeys((JalonError, HTTPException, ClientDisconnect), _explain)
    app = Starlette(routes=routes, exception_handlers=handlers, max_body_size=MAX_BODY_BYTES)
    return Guard(app, access, tokens_of(engine))

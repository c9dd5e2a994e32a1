"""Making responses. Whatever comes from a run is escaped, and its invisible characters are shown."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Final
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from jalon.cli.terminal import safe
from jalon.cli.web import forms, plans, subjects
from jalon.cli.web.numbers import whole_numbers
from jalon.common.times import SECOND, to_datetime
from jalon.common.wording import count_of, duration, zoned_time
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.state.money import show_amount
from jalon.statemachine.core.text import excerpt
from jalon.statemachine.core.views import run
from jalon.statemachine.core.views.events import holds_secret

# How a message that advises a person at a shell ends, and what a program and a person at a page are told instead.
_ENDINGS: Final = {
    r"jalon workflows --all": ("GET /api/runs", "Runs"),
    r"jalon schedule list": ("GET /api/schedules", "Schedules"),
    r"Give more of the id\.": ("Give a whole id, or a name.",) * 2,
    r"`jalon approve`\.": ("`approve`.",) * 2,
    r"`jalon reply`\.": ("`text` or `value`.",) * 2,
    r"`jalon resolve`\.": ("`applied`, `retry` or `fail`.",) * 2,
    r"say so with --role, or with roles= in Python\.": ("list it in `roles`.", "tick the box."),
    r"with --as NAME, or with by= in Python\.": ("with their name as `by`.", 'with their name under "Answer as".'),
    r": jalon cancel .+ --no-clean-up": (': {"cleanUp": false}', ", with the button on its page."),
    r" Follow it with: jalon workflow .+ --watch": ("", ""),
}


def has_bearer(request: Request) -> bool:
    """Past the guard, that means that it has a token."""
    return request.headers.get("authorization", "").partition(" ")[0].lower() == "bearer"


def in_callers_terms(message: str, request: Request) -> str:
    for ending, (for_a_program, for_a_page) in _ENDINGS.items():
        message = re.sub(f"{ending}$", for_a_program if has_bearer(request) else for_a_page, message)
    return message


def is_api(request: Request) -> bool:
    return str(request.scope["path"]).startswith("/api/") or "is_api" in request.scope


def take_as_api(request: Request) -> None:
    request.scope["is_api"] = True


def as_json(value: object, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")


def link(path: str, query: Mapping[str, Any] | None = None, **changes: Any) -> str:
    """A change to None takes that parameter out."""
    kept = {name: value for name, value in {**(query or {}), **changes}.items() if value not in (None, "")}
    return f"{path}?{urlencode(kept)}" if kept else path


def segment(text: str) -> str:
    return quote(text, safe="")


def run_path(run_id: str) -> str:
    # A browser would take `..` for a step up. No id ends with a space, so the routes drop it.
    return f"/runs/{segment(run_id if run_id.strip('.') else f'{run_id} ')}"


def _time(at: int | datetime, style: str = "full") -> Markup:
    """The page's script puts it in the reader's words and time zone."""
    moment = to_datetime(at) if isinstance(at, int) else at
    stamp, shown = moment.isoformat(timespec="milliseconds"), zoned_time(moment)
    return Markup('<time datetime="{}" data-style="{}">{}</time>').format(stamp, style, shown)


def _as_text(value: object) -> object:
    return safe(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_TEMPLATES: Final = jinja2.Environment(
    loader=jinja2.PackageLoader("jalon.cli.web"),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals |= {
    "link": link,
    "run_path": run_path,
    "label_of": run.label_of,
    "request_of": run.Request.of,
    "subjects": subjects,
    "form_of": forms.form_of,
    "render_plan": plans.render_plan,
    "holds_secret": holds_secret,
}
_TEMPLATES.filters |= {
    "duration": duration,
    "micro": lambda microseconds: duration(microseconds / SECOND),
    "time": _time,
    "moment": datetime.fromisoformat,
    "count_of": count_of,
    "grouped": "{:,}".format,
    "segment": segment,
    "load": JSON.load,
    "excerpt": excerpt,
    "amount": show_amount,
    "whole_numbers": whole_numbers,
}


def render(template: str, status: int = 200, /, **values: object) -> Response:
    return HTMLResponse(_TEMPLATES.get_template(template).render(values), status)

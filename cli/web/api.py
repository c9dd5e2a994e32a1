"""The HTTP API: the command line's JSON, from the same functions."""

from typing import Any, Final

from msgspec import Raw, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from jalon.cli import calls
from jalon.cli.context import context
from jalon.cli.web import metrics, reading, streaming
from jalon.cli.web.answering import Answering
from jalon.cli.web.guard import caller_of, refuse_if_read_only, signer_of, token_of
from jalon.cli.web.launcher import Launcher
from jalon.cli.web.offers import Offers, Served
from jalon.cli.web.rendering import as_json, has_bearer, in_callers_terms, link, take_as_api
from jalon.journal.errors import JalonError
from jalon.journal.values.codec import JSON
from jalon.statemachine.agents.launch import order_of
from jalon.statemachine.core.clock import optional_microseconds
from jalon.statemachine.core.engine.tags import read_tags
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.core.state.budgets import LIMIT_NAMES, Limits
from jalon.statemachine.core.views.run import history_of
from jalon.statemachine.notifications.requests import request_json
from jalon.statemachine.queries import Browser

# Runs are read so many at a time, so that a long list holds up nobody else.
_STRIDE: Final = 2000


class _Body(Struct, forbid_unknown_fields=True, rename="camel"):
    pass


class _Terms(_Body):
    timeout: str | None = None
    limits: dict[str, Any] = {}

    def read_limits(self) -> Limits | None:
        if unknown := [name for name in self.limits if name not in LIMIT_NAMES]:
            raise InvalidInput(f"`limits` has no {unknown[0]!r:.80}. Its names are: {', '.join(LIMIT_NAMES)}.")
        return Limits(**self.limits) if self.limits else None

    def flags(self) -> list[str]:
        self.read_limits()
        optional_microseconds(self.timeout)
        return [*(f"--limit={name}={value}" for name, value in self.limits.items()), *_flags(timeout=self.timeout)]


class _Start(_Terms):
    target: str = ""
    input: Raw = reading.ABSENT
    task: str | None = None
    id: str | None = None
    name: str | None = None
    tags: dict[str, str] = {}

    def check(self, *, is_agent: bool) -> None:
        if is_agent and self.input:
            raise InvalidInput("An agent takes `task`, not `input`.")
        if not is_agent and self.task is not None:
            raise InvalidInput("Only an agent takes `task`. This target takes `input`.")
        if self.input and not bytes(self.input).startswith(b"{"):
            raise InvalidInput('`input` is an object of arguments by name, as in {"count": 3}.')
        if order_of(self.task or "").is_loop:
            raise HTTPException(403, "A request starts one run, and /loop goes on for ever. Give it with `jalon run`.")


class _Signed(_Body):
    by: str | None = None


class _Cancel(_Body):
    clean_up: bool = True


def _flags(**given: str | None) -> list[str]:
    """Each in one piece, so that no value can pass for a flag."""
    return [f"--{name}={value}" for name, value in given.items() if value is not None]


def _name_on_token(request: Request) -> str | None:
    return token.name if (token := token_of(request)) else None


class Api:
    def __init__(self, engine: Browser, launcher: Launcher, offers: Offers) -> None:
        self._engine = engine
        self._launcher = launcher
        self._offers = offers
        self._answering = Answering(engine, launcher)

    def routes(self) -> list[Route]:
        reads = {"runs": self.runs, "runs/{id}": self.run, "runs/{id}/events": self.events, "requests": self.requests}
        reads |= {"runs/{id}/stream": self.stream, "schedules": self.schedules, "limiters": self.limiters}
        acts = {
            "runs": self.start,
            "answers": self._answering.answer_many,
            "runs/{id}/requests/{request}/answer": self.answer,
            "runs/{id}/signals/{name}": self.signal,
            "runs/{id}/stop": self.stop,
            "runs/{id}/cancel": self.cancel,
            "runs/{id}/resume": self.resume,
            "schedules/{name}/pause": self.pause_schedule,
            "schedules/{name}/resume": self.resume_schedule,
        }
        return [
            *(Route(f"/api/{path}", read) for path, read in reads.items()),
            *(Route(f"/api/{path}", act, methods=["POST"]) for path, act in acts.items()),
            Route("/metrics", self.metrics),
        ]

    async def runs(self, request: Request) -> Response:
        engine, limit = self._engine, reading.number(request, "limit")
        wanted = await reading.run_filter(request, engine, with_rows=True)
        cursor = await reading.named_run(request, engine, "before")
        found: list[dict[str, Any]] = []
        has_more = True
        while has_more and len(found) != limit:
            stride = _STRIDE if limit is None else min(_STRIDE, limit - len(found))
            listed, has_more = await engine.page(wanted, limit=stride, cursor=cursor)
            found += (each.run.to_json() for each in listed)
            cursor = listed[-1].run.id if listed else None
        response = as_json(found)
        if has_more:
            response.headers["Link"] = f'<{link("/api/runs", request.query_params, before=cursor)}>; rel="next"'
        return response

    async def run(self, request: Request) -> Response:
        return await self._report(request, await reading.run_id(request, self._engine))

    async def events(self, request: Request) -> Response:
        after, agent = reading.number(request, "after", least=0) or 0, reading.text(request, "agent") or None
        events = await self._engine.events(await reading.run_id(request, self._engine), agent, after=after)
        return as_json([event.to_json() for event in events])

    async def stream(self, request: Request) -> Response:
        run_id = await reading.run_id(request, self._engine)
        return streaming.respond(self._engine, run_id, streaming.offset_of(request), caller_of(request).is_allowed)

    async def metrics(self, request: Request) -> Response:
        take_as_api(request)
        return metrics.respond(await self._engine.measure())

    async def requests(self, request: Request) -> Response:
        found = await self._engine.find_requests(await reading.request_filter(request, self._engine))
        return as_json([request_json(each, context.command) for each in found])

    async def limiters(self, request: Request) -> Response:
        return as_json([limiter.to_json() for limiter in await self._engine.limiters()])

    async def start(self, request: Request) -> Response:
        given, served = await reading.body(request, _Start), [*self._offers.commands, *self._offers.programs]
        if given.target not in served:
            listed = ", ".join(served) or "none; name one with `jalon ui --serve TARGET`"
            raise HTTPException(403, f"`target` is not one that this server starts. Its targets: {listed}.")
        given.check(is_agent=calls.is_agent(given.target))
        flags = given.flags()
        try:
            run_id = await self._record(given, flags, _name_on_token(request))
        except InvalidInput as error:
            # Another process may have refused it, so the error's class doesn't tell a clash from a misfit.
            if given.id is not None and await self._engine.has_run(given.id):
                raise Refused(str(error)) from None
            raise
        return await self._report(request, run_id, carries_on=True)

    async def _record(self, given: _Start, flags: list[str], initiator: str | None) -> str:
        if given.target in self._offers.commands:
            named = _flags(id=given.id, name=given.name, task=given.task, initiator=initiator)
            named += (f"--tag={name}={value}" for name, value in read_tags(given.tags).items())
            flags = [*flags, *named, *self._offers.commands[given.target]]
            return await self._launcher.record(given.target, flags, bytes(given.input) or None)
        program, entry = self._offers.programs[given.target]
        call = program.call(entry, JSON.load(given.input or b"{}"))
        terms: dict[str, Any] = {"timeout": given.timeout, "limits": given.read_limits(), "tags": given.tags}
        return (await self._engine.start(call, id=given.id, name=given.name, initiator=initiator, **terms)).id

    async def fire(self, served: Served, request: Request) -> Response:
        take_as_api(request)
        if request.method != served.trigger.method:
            raise HTTPException(405)
        # Even its GET starts a run, and a browser sends its cookie with any GET that a link or an image asks for.
        if not has_bearer(request):
            raise HTTPException(401, "A trigger takes the token only as `Authorization: Bearer TOKEN`.")
        if refusal := refuse_if_read_only(request):
            return refusal
        call = served.program.call_on(served.trigger, JSON.load(await reading.json_body(request, "{}")))
        run_id = await self._engine.fire(served.trigger, call, _name_on_token(request))
        return await self._report(request, run_id, carries_on=True)

    async def answer(self, request: Request) -> Response:
        run_id, carries_on, said = await self._answering.answer_one(request)
        return await self._report(request, run_id, carries_on=carries_on, **said)

    async def signal(self, request: Request) -> Response:
        value, run_id = await reading.json_body(request, "null"), await reading.run_id(request, self._engine)
        if (resume := reading.text(request, "resume")) not in ("", "true", "false"):
            raise InvalidInput(f"`resume` is true or false, not {resume!r}.")
        key = request.headers.get("idempotency-key")
        is_new = await self._engine.signal_as(
            run_id, reading.part(request, "name"), value, key, _name_on_token(request)
        )
        return await self._report(
            request, run_id, carries_on=resume == "true", **({} if key is None else {"duplicate": not is_new})
        )

    async def stop(self, request: Request) -> Response:
        given, run_id = await reading.body(request, _Signed), await reading.run_id(request, self._engine)
        await self._engine.stop_as(run_id, signer_of(request, given.by).name)
        return await self._report(request, run_id)

    async def cancel(self, request: Request) -> Response:
        given, run_id = await reading.body(request, _Cancel), await reading.run_id(request, self._engine)
        await self._launcher.cancel(run_id, clean_up=given.clean_up, by=_name_on_token(request))
        return await self._report(request, run_id)

    async def resume(self, request: Request) -> Response:
        flags = (await reading.body(request, _Terms)).flags()
        run = await self._engine.inspect(await reading.run_id(request, self._engine))
        if not history_of(run).is_final:
            await self._launcher.resume(run.id, flags)
        elif run.state != "done":
            raise Refused(f"Run {run.id} is over: it is {run.label}, and no resume undoes that.")
        return await self._report(request, run.id)

    async def schedules(self, request: Request) -> Response:
        return as_json(await self._engine.schedules.list())

    async def pause_schedule(self, request: Request) -> Response:
        by = signer_of(request, (await reading.body(request, _Signed)).by).name
        return as_json(await self._engine.schedules_as(by).pause(reading.part(request, "name")))

    async def resume_schedule(self, request: Request) -> Response:
        by = signer_of(request, (await reading.body(request, _Signed)).by).name
        return as_json(await self._engine.schedules_as(by).resume(reading.part(request, "name")))

    async def _report(self, request: Request, run_id: str, *, carries_on: bool = False, **more: object) -> Response:
        try:
            if carries_on:
                await self._launcher.carry_on(run_id)
        except JalonError as error:
            # What was asked for is recorded, and the caller must not think otherwise.
            more["resumeError"] = in_callers_terms(str(error), request)
        return as_json((await self._engine.inspect(run_id)).to_json() | more)

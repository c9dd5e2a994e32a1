"""The pages. They only read: whatever a page does, it does through the API."""

import asyncio
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from jalon.cli import display
from jalon.cli.web import reading
from jalon.cli.web.chart import Chart, style_of
from jalon.cli.web.rendering import render
from jalon.journal.errors import InvalidJournal
from jalon.statemachine.audit.story import Story
from jalon.statemachine.core.views.run import history_of
from jalon.statemachine.queries import Browser

_RUNS: Final = 50
_CARDS: Final = 20
_CARDS_IN_A_RUN: Final = 3
_LINES: Final = 200
_TABS: Final = ("timeline", "conversations", "entries", "details")


class Slice(NamedTuple):
    """One page of a list, counted from 1."""

    items: Sequence[Any]
    number: int
    has_more: bool


def _slice(items: Sequence[Any], number: int | None, size: int) -> Slice:
    """The last page, unless another is asked for."""
    last = max(-(-len(items) // size), 1)
    number = min(number or last, last)
    return Slice(items[(number - 1) * size : number * size], number, number < last)


class Pages:
    def __init__(self, engine: Browser) -> None:
        self._engine = engine

    def routes(self) -> list[Route]:
        pages = {"/": self.inbox, "/runs": self.runs, "/runs/{id}": self.run, "/batches": self.batches}
        pages["/schedules"] = self.schedules
        return [Route(path, page) for path, page in pages.items()]

    async def _show(self, request: Request, section: str, template: str, **values: Any) -> Response:
        asked, query = await self._engine.count_requests(), dict(request.query_params)
        return await asyncio.to_thread(
            render, template, section=section, asked=asked, query=query, now=self._engine.now(), **values
        )

    async def inbox(self, request: Request) -> Response:
        engine, number = self._engine, reading.number(request, "page") or 1
        run_id = await reading.named_run(request, engine, "run")
        found = await engine.inbox(run_id, offset=(number - 1) * _CARDS, limit=_CARDS + 1)
        page, total = Slice(found[:_CARDS], number, len(found) > _CARDS), await engine.count_requests(run_id)
        return await self._show(request, "inbox", "inbox.html", page=page, total=total, run_id=run_id)

    async def runs(self, request: Request) -> Response:
        engine, after = self._engine, reading.text(request, "after")
        wanted = await reading.run_filter(request, engine, with_rows=bool(reading.text(request, "rows")))
        cursor = after or reading.text(request, "before") or None
        page = await engine.page(wanted, limit=_RUNS, cursor=cursor, newer=bool(after))
        more = {"has_newer": page.has_more if after else bool(cursor), "has_older": bool(after) or page.has_more}
        counts = await engine.count(wanted)
        return await self._show(request, "runs", "runs.html", page=page, wanted=wanted, counts=counts, **more)

    async def batches(self, request: Request) -> Response:
        number = reading.number(request, "page") or 1
        found = await self._engine.batches(offset=(number - 1) * _CARDS, limit=_CARDS + 1)
        page = Slice(found[:_CARDS], number, len(found) > _CARDS)
        return await self._show(request, "batches", "batches.html", page=page)

    async def schedules(self, request: Request) -> Response:
        page = _slice(await self._engine.schedules.list(), reading.number(request, "page") or 1, _RUNS)
        found = [(shown, await self._engine.runs_of_schedule(shown["name"])) for shown in page.items]
        return await self._show(request, "schedules", "schedules.html", page=page._replace(items=found))

    async def run(self, request: Request) -> Response:
        engine, run_id = self._engine, await reading.run_id(request, self._engine)
        chain = await engine.verify(run_id, allow_plain=True)
        try:
            story = await engine.story(run_id, at=reading.number(request, "at"))
        except InvalidJournal as error:
            raise InvalidJournal(" ".join([str(error), *(finding.message for finding in chain.findings)])) from None
        run, history = story.run, history_of(story.run)
        tab = given if (given := reading.text(request, "tab")) in _TABS else _TABS[0]
        is_present = story.at is None
        return await self._show(
            request,
            "runs",
            "run.html",
            story=story,
            run=run,
            history=history,
            chain=chain,
            warnings=list(display.warnings(run))[:_CARDS],
            waits=list(display.other_waits(run))[:_CARDS],
            requests=[history.requests[request.id].opened for request in run.requests[:_CARDS_IN_A_RUN]],
            batch=await engine.as_batch(run, is_present=is_present) if history.created.pass_of else None,
            rows_asking=await engine.count_requests(run_id) if history.created.pass_of and is_present else 0,
            tab=tab,
            **await asyncio.to_thread(_tab, request, story, tab),
        )


def _tab(request: Request, story: Story, tab: str) -> dict[str, Any]:
    chosen, number = reading.text(request, "machine"), reading.number(request, "page")
    if tab == "entries":
        events = [event for event in story.events if not chosen or event.concerns(chosen)]
        return {"chosen": chosen, "page": _slice(events, number, _LINES)}
    if tab == "conversations":
        talks = {(each.path, each.part): each for each in story.transcripts}
        shown = talks.get((chosen, reading.number(request, "part") or 1), next(iter(story.transcripts), None))
        calls = {call.id: call.name for message in (shown.messages if shown else ()) for call in message.tool_calls}
        page = _slice(shown.messages if shown else [], number, _LINES)
        return {"talks": list(talks.items()), "shown": shown, "tools": calls, "page": page}
    if tab == "details":
        return {"facts": display.facts(story.run)}
    chart = Chart(story, chosen, draws_many=bool(reading.text(request, "lanes")))
    operations = [span for span in chart.operations[chosen] if story.at is None or span.seq <= story.at]
    return {"chosen": chosen, "chart": chart, "style_of": style_of, "page": _slice(operations, number, _RUNS)}

"""The pages that list things. Like all pages they only read: whatever a page does, it does through the API."""

import asyncio
from collections.abc import Sequence
from typing import Any, Final

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from jalon.cli.web import reading
from jalon.cli.web.guard import token_of
from jalon.cli.web.launcher import Launcher
from jalon.cli.web.paging import Slice, slice_of
from jalon.cli.web.rendering import link, render
from jalon.journal.queries.requests import Place, Wanted
from jalon.statemachine.browsing.cards import Card
from jalon.statemachine.queries import Browser

_RUNS: Final = 50
_CARDS: Final = 20
_INTERRUPTED: Final = 3


class Site:
    """What all pages share."""

    def __init__(self, engine: Browser, launcher: Launcher) -> None:
        self._engine = engine
        self._launcher = launcher

    async def _show(self, request: Request, section: str, template: str, **values: Any) -> Response:
        token = token_of(request)
        values |= {"token": token, "may_act": not (token and token.is_read_only), "query": dict(request.query_params)}
        values |= {"asked": await self._engine.count_requests(Wanted()), "has_worker": self._launcher.has_worker}
        values |= {"section": section, "now": self._engine.now(), "known": set(reading.shown_places(request))}
        return await asyncio.to_thread(render, template, **values)

    async def _cards(self, request: Request, places: Sequence[Place]) -> list[Card]:
        """With those that the page shows already, which stay on it whatever has become of them."""
        cards = await self._engine.cards(list(dict.fromkeys([*places, *reading.shown_places(request)])))
        return [card._replace(obstacle=self._obstacle(card)) for card in cards]

    def _obstacle(self, card: Card) -> str:
        problem = card.run.is_ready and self._launcher.problem_of(card.run.id, card.pass_id)
        return f"Nothing has followed, since the run couldn't be started. {problem}" if problem else card.obstacle


class Pages(Site):
    def routes(self) -> list[Route]:
        pages = {"/": self.inbox, "/review": self.review, "/runs": self.runs, "/batches": self.batches}
        pages |= {"/schedules": self.schedules, "/limiters": self.limiters}
        return [Route(path, page) for path, page in pages.items()]

    async def inbox(self, request: Request) -> Response:
        engine, wanted = self._engine, await reading.request_filter(request, self._engine)
        # A page is named by the request before it, so that others' answers don't move requests past the reader.
        after, before = (next(iter(reading.places(request, name)), None) for name in ("after", "before"))
        offset = ((reading.number(request, "page") or 1) - 1) * _CARDS
        found = await engine.open_places(
            wanted, limit=_CARDS + 1, offset=offset, cursor=before or after, earlier=bool(before)
        )
        places, has_more = sorted(found[:_CARDS]), len(found) > _CARDS
        interrupted, interrupted_count = ([], 0) if any(wanted) else await engine.interrupted(_INTERRUPTED)
        return await self._show(
            request,
            "inbox",
            "inbox.html",
            wanted=wanted,
            cards=await self._cards(request, places),
            places=places,
            total=await engine.count_requests(wanted),
            has_earlier=has_more if before else bool(after or offset),
            has_later=bool(before) or has_more,
            interrupted=interrupted,
            interrupted_count=interrupted_count,
            most=reading.MOST_PLACES,
        )

    async def review(self, request: Request) -> Response:
        """Its address names each request, so that none can join the list while someone is about to answer it."""
        if not (places := reading.places(request, "requests")):
            wanted = await reading.request_filter(request, self._engine)
            found = await self._engine.open_places(wanted, limit=reading.MOST_PLACES)
            back = link("/", run=wanted.run, q=wanted.text)
            return RedirectResponse(f"/review?requests={','.join(map(str, found))}" if found else back, 303)
        groups: dict[object, list[Card]] = {}
        for card in await self._cards(request, places):
            opened = card.opened
            groups.setdefault((opened.kind, bytes(opened.schema), opened.approvers), []).append(card)
        return await self._show(request, "inbox", "review.html", groups=list(groups.values()))

    async def runs(self, request: Request) -> Response:
        engine, after = self._engine, reading.text(request, "after")
        # A search is for something in particular, so it takes in the rows of batches.
        with_rows = any(reading.text(request, name) for name in ("rows", "q", "tag"))
        wanted = await reading.run_filter(request, engine, with_rows=with_rows)
        cursor = after or reading.text(request, "before") or None
        page = await engine.page(wanted, limit=_RUNS, cursor=cursor, newer=bool(after))
        values: dict[str, Any] = {"page": page, "wanted": wanted, "counts": await engine.count(wanted)}
        values |= {"has_newer": page.has_more if after else bool(cursor), "has_older": bool(after) or page.has_more}
        creations = await engine.creations([run.id for run, _ in page.runs])
        return await self._show(request, "runs", "runs.html", creations=creations, **values)

    async def batches(self, request: Request) -> Response:
        number = reading.number(request, "page") or 1
        found = await self._engine.batches(offset=(number - 1) * _CARDS, limit=_CARDS + 1)
        page = Slice(found[:_CARDS], number, len(found) > _CARDS)
        return await self._show(request, "batches", "batches.html", page=page)

    async def schedules(self, request: Request) -> Response:
        page = slice_of(await self._engine.schedules.list(), reading.number(request, "page") or 1, _RUNS)
        found = [(shown, await self._engine.runs_of_schedule(shown["name"])) for shown in page.items]
        return await self._show(request, "schedules", "schedules.html", page=page._replace(items=found))

    async def limiters(self, request: Request) -> Response:
        page = slice_of(await self._engine.limiters(), reading.number(request, "page") or 1, _CARDS)
        return await self._show(request, "limiters", "limiters.html", page=page)

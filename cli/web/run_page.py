"""The page of one run."""

import asyncio
import itertools
import re
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from jalon.cli import display
from jalon.cli.web import conversations, reading
from jalon.cli.web.chart import Chart, style_of
from jalon.cli.web.pages import Site
from jalon.cli.web.paging import Slice, slice_of
from jalon.journal.queries.requests import Place, Wanted
from jalon.journal.rows import ChunkRow
from jalon.journal.values.codec import JSON
from jalon.statemachine.audit.story import Story
from jalon.statemachine.browsing.cards import Card
from jalon.statemachine.browsing.code import why_unloadable
from jalon.statemachine.browsing.steps import find_spans, input_of
from jalon.statemachine.core.views.run import Run, RunSummary, history_of
from jalon.statemachine.queries import as_batch

_CARDS: Final = 3
_NOTES: Final = 20
_STEPS: Final = 50
_CAUSES: Final = 50
_LINES: Final = 200
_CHUNKS: Final = 400
_STREAMS: Final = 4
_STREAM_CHARACTERS: Final = 4000
_TABS: Final = ("timeline", "conversations", "entries", "details")


class Resume(NamedTuple):
    """What the page offers. `raises` is the limit, or `timeout`, that must be raised first, from `present`."""

    why_not: str = ""
    raises: str = ""
    present: float | None = None


class RunPage(Site):
    def routes(self) -> list[Route]:
        return [Route("/runs/{id}", self.run)]

    async def run(self, request: Request) -> Response:
        engine, run_id = self._engine, await reading.run_id(request, self._engine)
        story, chain = await engine.verified_story(run_id, reading.number(request, "at"))
        run, history = story.run, history_of(story.run)
        tab = given if (given := reading.text(request, "tab")) in _TABS else _TABS[0]
        causes = reading.number(request, "causes") or 1
        present = await self._present(request, run, causes) if story.at is None else _past(run)
        answered = [each for each in history.requests.values() if each.answer]
        return await self._show(
            request,
            "runs",
            "run.html",
            story=story,
            run=run,
            history=history,
            chain=chain,
            is_cancelling=display.is_cancelling(run),
            cost=display.spent(run),
            warnings=list(display.warnings(run))[:_NOTES],
            waits=list(display.other_waits(run)),
            answered=sorted(answered, key=lambda each: -each.answer.at if each.answer else 0),
            most=_NOTES,
            batch=as_batch(run) if history.created.pass_of else None,
            causes=(causes, _CAUSES),
            tab=tab,
            **present,
            **await asyncio.to_thread(_tab, request, story, tab),
        )

    async def _present(self, request: Request, run: Run[Any], causes: int) -> dict[str, Any]:
        """What is known only of the run as it is now."""
        engine, history = self._engine, history_of(run)
        await engine.count_rows(run, slice((causes - 1) * _CAUSES, causes * _CAUSES))
        places = await engine.places_in(run.id, [each.id for each in run.requests[:_CARDS]])
        asking = await engine.count_requests(Wanted(run.id)) if history.created.pass_of else 0
        return {
            "cards": await self._cards(request, places),
            "rows_asking": asking,
            "streams": _streams(await engine.latest_chunks(run.id, _CHUNKS)),
            "resume": await self._resume(run, asking),
            "unloadable": "" if history.is_final or run.is_owned or history.served else why_unloadable(history.created),
            "problem": self._launcher.problem_of(run.id) if run.is_ready else "",
        }

    async def _resume(self, run: Run[Any], rows_asking: int) -> Resume | None:
        """None where a resume would change nothing."""
        history = history_of(run)
        tally = as_batch(run).tally if history.created.pass_of else None
        has_rows_to_run = tally and sum(tally.counts.values()) - tally.counts["done"] > rows_asking + tally.queued
        has_work = not history.served if run.is_ready else run.state == "error" or has_rows_to_run
        if run.is_owned or history.is_final or not has_work:
            return None
        flag, _, setting = display.flag_to_raise(run).partition(" ")
        is_late = history.deadline is not None and history.deadline <= self._engine.now()
        raises = "timeout" if is_late or flag == "--timeout" else setting.partition("=")[0]
        # A limit that the code declares is recorded only in the error.
        declared = re.search(rf"its limit {re.escape(raises)}=([0-9.]*[0-9])", run.error or "")
        present = history.limits.get(raises, JSON.load(declared[1].encode()) if declared else None)
        return Resume(await self._engine.why_not_resume(run), raises, present)


def _past(run: Run[Any]) -> dict[str, Any]:
    summary = RunSummary(run.id, run.name, run.workflow, run.state, run.reason, run.label, False, None, 0, None, None)
    opened = (history_of(run).requests[request.id].opened for request in run.requests[:_CARDS])
    cards = [Card(Place(0, number), each, "open", None, summary) for number, each in enumerate(opened)]
    return {"cards": cards, "rows_asking": 0, "streams": [], "resume": None, "unloadable": "", "problem": ""}


def _streams(chunks: Sequence[ChunkRow]) -> list[tuple[ChunkRow, str]]:
    """The end of what each of the latest attempts has emitted. Texts run on, and other values get a line each."""
    by_attempt: dict[tuple[str, str, int], list[ChunkRow]] = {}
    for chunk in chunks:
        by_attempt.setdefault((chunk.path, chunk.step, chunk.attempt), []).append(chunk)
    found = []
    for some in list(by_attempt.values())[-_STREAMS:]:
        text = "".join(JSON.load(it.value.encode()) if it.value.startswith('"') else f"{it.value}\n" for it in some)
        is_cut = len(text) > _STREAM_CHARACTERS or len(chunks) == _CHUNKS
        found.append((some[0], "…" * is_cut + text[-_STREAM_CHARACTERS:]))
    return found


def _tab(request: Request, story: Story, tab: str) -> dict[str, Any]:
    chosen, number = reading.text(request, "machine"), reading.number(request, "page")
    if tab == "entries":
        page = slice_of(story.entries_of(chosen), number, _LINES)
        return {"chosen": chosen, "page": page._replace(items=story.events(page.items))}
    if tab == "conversations":
        talks = {(each.path, each.part): each for each in story.transcripts}
        shown = talks.get((chosen, reading.number(request, "part") or 1), next(iter(story.transcripts), None))
        page = slice_of(conversations.exchanges(shown.messages if shown else []), number, _LINES // 2)
        return {"talks": list(talks.items()), "shown": shown, "page": page, "is_failure": conversations.is_failure}
    if tab == "details":
        return {"facts": display.facts(story.run)}
    return _timeline(request, story, chosen, number)


def _timeline(request: Request, story: Story, chosen: str, number: int | None) -> dict[str, Any]:
    spans = story.spans if story.at is None else [span for span in story.spans if span.seq <= story.at]
    seq = reading.number(request, "step")
    step = next((span for span in spans if span.seq == seq), None) if seq else None
    chosen = step.owner.path if step else chosen
    chart = Chart(story, chosen, draws_many=bool(reading.text(request, "lanes")))
    operations = list(itertools.takewhile(lambda span: span.seq <= (story.at or span.seq), chart.operations[chosen]))
    if step in operations:
        number = operations.index(step) // _STEPS + 1
    found: Slice | None = None
    matches = find_spans(spans, text, story.at) if (text := reading.text(request, "q")) else []
    if text:
        found = slice_of(matches, reading.number(request, "found") or 1, _NOTES)
    values = {"chosen": chosen, "chart": chart, "page": slice_of(operations, number, _STEPS), "step": step}
    return values | {"found": found, "match_count": len(matches), "style_of": style_of, "input_of": input_of}

"""An engine with what a server needs beyond the public one, such as reading by the page.

None of it runs a run's code.
"""

import asyncio
import functools
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any, Final, NamedTuple

import msgspec

from jalon.journal.errors import InvalidJournal
from jalon.journal.format.entries import RequestOpened, State
from jalon.journal.queries import listing, scheduled
from jalon.journal.queries.batches import latest_passes, row_errors
from jalon.journal.queries.listing import Filter
from jalon.journal.store.reader import Reader
from jalon.journal.values.codec import JSON
from jalon.specs.language.compiled import Trigger
from jalon.statemachine.audit.measures import Measures, measure
from jalon.statemachine.audit.story import Story, tell_story
from jalon.statemachine.batches.roster import Tally, commonest_causes
from jalon.statemachine.batches.spec import PassSpec
from jalon.statemachine.core.engine import control
from jalon.statemachine.core.engine.feed import Feed
from jalon.statemachine.core.engine.following import Chunk
from jalon.statemachine.core.engine.lookup import list_runs, require_run
from jalon.statemachine.core.errors import Refused, UnknownRun
from jalon.statemachine.core.operations.workflow import WorkflowCall
from jalon.statemachine.core.text import storable_text
from jalon.statemachine.core.views.events import Event
from jalon.statemachine.core.views.run import Run, RunSummary, history_of
from jalon.statemachine.engine import Engine
from jalon.statemachine.schedules.job import key_of
from jalon.statemachine.schedules.service import Schedules
from jalon.statemachine.strategies import trigger_runs

_LATEST_RUNS: Final = 20
# Each holds its run's history in memory.
_FEEDS_KEPT: Final = 16


class Listed(NamedTuple):
    run: RunSummary
    updated_us: int


class Page(NamedTuple):
    """Newest first. `has_more` is about the direction that was asked for."""

    runs: list[Listed]
    has_more: bool


class Asked(NamedTuple):
    """An open request, with the run that it is in."""

    opened: RequestOpened
    run: RunSummary


class Batch(NamedTuple):
    """A pass. `tally` is None until it has first counted its rows."""

    run: Run[Any]
    spec: PassSpec
    tally: Tally | None


class Browser(Engine):
    def now(self) -> int:
        return self._clock.now()

    @functools.cached_property
    def draining(self) -> asyncio.Event:
        return asyncio.Event()

    def drain(self) -> None:
        super().drain()
        self.draining.set()

    async def find_whole(self, reference: str) -> str:
        """As `find`, but never by a piece of an id: a program that asks for `order-1` must not get `order-17`."""
        id = await self.find(reference)
        if reference not in (id, "last"):
            row = await self._host.read(lambda reader: require_run(reader, id))
            if row.name != reference:
                raise UnknownRun(f"There is no run {reference!r}. Give a whole id, or a name.")
        return id

    async def has_run(self, id: str) -> bool:
        return await self._host.read(lambda reader: reader.run(storable_text(id))) is not None

    @functools.cached_property
    def _feeds(self) -> dict[tuple[str, str | None, int], Feed]:
        return {}

    async def events(self, id: str, agent: str | None, *, after: int) -> list[Event]:
        """An event's words depend on all before it, so a caller's feed is kept for when it asks for the next ones."""
        feed = self._feeds.pop((id, agent, after), None) or self.logs(id, agent)
        events = [event for event in await feed if event.seq > after]
        if after:
            self._feeds[id, agent, events[-1].seq if events else after] = feed
        if len(self._feeds) > _FEEDS_KEPT:
            del self._feeds[next(iter(self._feeds))]
        return events

    async def stop_as(self, id: str, by: str) -> Run[Any]:
        return await control.stop(self._host, id, by=by)

    def schedules_as(self, by: str) -> Schedules:
        return Schedules(self._host, by=by)

    async def page(self, wanted: Filter, *, limit: int, cursor: str | None = None, newer: bool = False) -> Page:
        """The runs just older than the run `cursor`, or just `newer`."""
        now = self.now()
        listed = await self._host.read(lambda reader: list_runs(reader, wanted, now, limit + 1, cursor, newer=newer))
        found = [Listed(run, row.updated_at) for run, row in listed]
        return Page(found[:limit][:: -1 if newer else 1], len(found) > limit)

    async def count(self, wanted: Filter) -> Counter[State]:
        """By the state that is shown, whichever one is wanted."""
        counts, running = await self._host.read(lambda reader: listing.count_runs(reader, wanted))
        return Counter(counts) + Counter(RunSummary.of(row, self.now()).state for row in running)

    async def measure(self) -> Measures:
        now = self.now()
        return await self._host.read(lambda reader: measure(reader, now))

    def chunks(self, id: str, after: int) -> AsyncIterator[list[Chunk]]:
        """As `stream`, some chunks at a time."""
        return self._follower.pages(id, after)

    async def count_requests(self, id: str | None = None) -> int:
        return await self._host.read(lambda reader: listing.count_open_requests(reader, id))

    async def inbox(self, id: str | None, *, offset: int, limit: int) -> list[Asked]:
        """With those whose deadline has passed, until their run has noticed."""
        now = self.now()

        def query(reader: Reader) -> list[Asked]:
            return [
                Asked(row.opened, RunSummary.of(require_run(reader, row.run_id), now))
                for row in listing.open_requests(reader, id, offset=offset, limit=limit)
            ]

        return await self._host.read(query)

    async def require_digest(self, id: str, request: str, digest: str) -> None:
        """A request never changes, so this holds until it is answered."""
        known = await self._host.read(lambda reader: reader.request(id, request))
        if known is None or known.opened.digest != digest:
            raise Refused(f"Nothing was answered: {request} of {id} is not what was shown. Look at it again.")

    async def allow_nameless(self, id: str, request: str) -> None:
        """Someone with no name could be the very person whom an approval rules out."""
        known = await self._host.read(lambda reader: reader.request(id, request))
        if known and (wanted := known.opened.approvers) and (wanted.other_than or wanted.new):
            raise Refused(f'Not everyone may approve {request}, so give your name: under "Answer as", or as `by`.')

    async def fire(self, trigger: Trigger, call: WorkflowCall[Any]) -> str:
        return await trigger_runs.fire(self._host, trigger, call)

    async def story(self, id: str, *, at: int | None = None) -> Story:
        """A run's whole past, and the run as it stood at the entry `at`. Its chain is not checked."""

        def read(reader: Reader) -> Any:
            return require_run(reader, id), reader.entries(id), reader.inbox(id)

        try:
            row, entries, inbox = await self._host.read(read)
        except msgspec.DecodeError as error:
            raise InvalidJournal(f"Run {id} is damaged: one of its entries can't be read ({error}).") from None
        return await asyncio.to_thread(tell_story, row, entries, inbox, self.now(), at)

    async def runs_of_schedule(self, name: str) -> list[RunSummary]:
        """Its latest, newest first."""
        rows = await self._host.read(lambda reader: scheduled.latest_slots(reader, key_of(name), _LATEST_RUNS))
        return [RunSummary.of(row, self.now()) for row in rows]

    async def batches(self, *, offset: int, limit: int) -> list[Batch]:
        """The last pass over each, newest first."""
        rows = await self._host.read(lambda reader: latest_passes(reader, offset=offset, limit=limit))
        return [await self.as_batch(await self.inspect(row.id)) for row in rows]

    async def as_batch(self, run: Run[Any], *, is_present: bool = True) -> Batch:
        history = history_of(run)
        spec = msgspec.json.decode(history.created.input, type=dict[str, PassSpec])["spec"]
        tally = msgspec.convert(JSON.load(history.progress), Tally | None)
        if is_present and tally and tally.counts["error"] and not tally.causes:
            # A pass sorts its failures only when it rests. Until then the index has them, without their lines.
            errors = await self._host.read(lambda reader: row_errors(reader, spec.batch))
            tally.causes = commonest_causes((run_id, error, 0) for run_id, error in errors)
        return Batch(run, spec, tally)

"""An engine with what a server needs beyond the public one, such as reading by the page.

None of it runs a run's code.
"""

import asyncio
import functools
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import Any, Final, NamedTuple

import msgspec

from jalon.common.accounts import system_user
from jalon.journal.backend import NO_LIMIT
from jalon.journal.errors import InvalidJournal
from jalon.journal.format.entries import Entry, RunCreated, State
from jalon.journal.queries import chunks, listing, requests, scheduled
from jalon.journal.queries.batches import latest_pass, latest_passes
from jalon.journal.queries.listing import Filter
from jalon.journal.queries.requests import Place, Wanted
from jalon.journal.rows import ChunkRow, RequestRow, RunRow
from jalon.journal.store.reader import Reader
from jalon.specs.language.compiled import Trigger
from jalon.statemachine.audit.measures import Measures, measure
from jalon.statemachine.audit.story import Story, tell_story
from jalon.statemachine.audit.verify import Verifier
from jalon.statemachine.audit.verify_entries import Verification
from jalon.statemachine.batches.counting import recount
from jalon.statemachine.batches.roster import Tally
from jalon.statemachine.batches.spec import PassSpec
from jalon.statemachine.browsing import answers
from jalon.statemachine.browsing.answers import Address, Answer
from jalon.statemachine.browsing.cards import Card, read_cards
from jalon.statemachine.browsing.labels import with_labels
from jalon.statemachine.browsing.obstacles import NoteBook, Obstacles
from jalon.statemachine.core.engine import control
from jalon.statemachine.core.engine.feed import Feed
from jalon.statemachine.core.engine.following import Chunk
from jalon.statemachine.core.engine.lookup import list_runs, require_run
from jalon.statemachine.core.errors import UnknownRun
from jalon.statemachine.core.operations.workflow import WorkflowCall
from jalon.statemachine.core.text import storable_text
from jalon.statemachine.core.views.events import Event
from jalon.statemachine.core.views.run import Request, Run, RunSummary, history_of, is_answerable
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


class Interrupted(NamedTuple):
    """`doubtful_steps` names the `once` steps that it was in."""

    run: RunSummary
    doubtful_steps: list[str]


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
        wanted = with_labels(wanted, now := self.now())
        listed = await self._host.read(lambda reader: list_runs(reader, wanted, now, limit + 1, cursor, newer=newer))
        found = [Listed(run, row.updated_at) for run, row in listed]
        return Page(found[:limit][:: -1 if newer else 1], len(found) > limit)

    async def creations(self, ids: Sequence[str]) -> dict[str, RunCreated]:
        return await self._host.read(lambda reader: reader.creations(ids))

    async def count(self, wanted: Filter) -> Counter[State]:
        """By the state that is shown, whichever one is wanted."""
        wanted = with_labels(wanted, self.now())
        counts, running = await self._host.read(lambda reader: listing.count_runs(reader, wanted))
        return Counter(counts) + Counter(RunSummary.of(row, self.now()).state for row in running)

    async def measure(self) -> Measures:
        now = self.now()
        return await self._host.read(lambda reader: measure(reader, now))

    def chunks(self, id: str, after: int) -> AsyncIterator[list[Chunk]]:
        """As `stream`, some chunks at a time."""
        return self._follower.pages(id, after)

    async def count_requests(self, wanted: Wanted) -> int:
        return await self._host.read(lambda reader: requests.count_open(reader, wanted))

    async def open_places(self, wanted: Wanted, **page: Any) -> list[Place]:
        """With those whose deadline has passed, until their run has noticed."""
        return await self._host.read(lambda reader: requests.open_places(reader, wanted, **page))

    async def places_in(self, id: str, request_ids: Sequence[str]) -> list[Place]:
        return await self._host.read(lambda reader: requests.places_in(reader, id, request_ids))

    async def find_requests(self, wanted: Wanted) -> list[Request]:
        """As `requests`, among those that a search finds."""
        if not wanted.text:
            return await self.requests(wanted.run)
        places, now = await self.open_places(wanted, limit=NO_LIMIT), self.now()
        rows = (await self._host.read(lambda reader: requests.at_places(reader, places))).values()
        return [Request.of(it.run_id, it.opened) for it in rows if it.state == "open" and is_answerable(it.opened, now)]

    @functools.cached_property
    def _notes(self) -> NoteBook:
        return NoteBook()

    async def cards(self, places: Sequence[Place]) -> list[Card]:
        return await self._host.read(lambda reader: read_cards(reader, places, self._notes, self.now()))

    async def interrupted(self, limit: int) -> tuple[list[Interrupted], int]:
        """The latest runs whose process has died, and how many there are."""

        def describe(reader: Reader, row: RunRow) -> Interrupted:
            try:
                steps = self._notes.of(reader, row).doubtful_steps
            except InvalidJournal:
                steps = []
            return Interrupted(RunSummary.of(row, self.now()), steps)

        def query(reader: Reader) -> tuple[list[Interrupted], int]:
            rows = listing.interrupted(reader)
            return [describe(reader, row) for row in rows[:limit]], len(rows)

        return await self._host.read(query)

    async def are_left_to_a_pass(self, ids: Sequence[str]) -> bool:
        """Whether any is a ready row of a batch whose pass is running."""

        def query(reader: Reader) -> bool:
            batches = {row.batch for row in reader.runs_among(ids) if RunSummary.of(row, self.now()).is_ready}
            return any((latest := latest_pass(reader, batch)) and latest.is_owned for batch in batches if batch)

        return await self._host.read(query)

    async def why_not_resume(self, run: Run[Any]) -> str:
        return await self._host.read(
            lambda reader: Obstacles(reader, self._notes, self.now()).to_resume(run, require_run(reader, run.id))
        )

    async def request(self, id: str, request: str) -> RequestRow | None:
        return await self._host.read(lambda reader: reader.request(id, request))

    async def give(self, to: Address, answer: Answer) -> bool:
        return await self._host.send(
            lambda store: answers.give(store, self._time_to_answer(store, [to.run]), to, answer)
        )

    async def give_each(self, addresses: Sequence[Address], answer: Answer) -> list[bool | str]:
        runs = [address.run for address in addresses]
        return await self._host.send(
            lambda store: answers.give_each(store, self._time_to_answer(store, runs), addresses, answer)
        )

    async def signal_as(self, id: str, name: str, value: object, key: str | None, by: str | None) -> bool:
        return await self._signal(id, name, value, key, by or system_user())

    async def latest_chunks(self, id: str, limit: int) -> list[ChunkRow]:
        def query(reader: Reader) -> list[ChunkRow]:
            last = require_run(reader, id).last_chunk
            return [chunk for _, chunk in chunks.after(reader, id, last - limit, limit)] if last else []

        return await self._host.read(query)

    async def fire(self, trigger: Trigger, call: WorkflowCall[Any], initiator: str | None) -> str:
        return await trigger_runs.fire(self._host, trigger, call, initiator)

    async def verified_story(self, id: str, at: int | None) -> tuple[Story, Verification]:
        """The entries are read once for both."""
        verifier = Verifier(head=None, reindex=False, allow_plain=True, now=self.now())
        chain = await self._host.maintain(lambda maintenance: verifier.verify(maintenance, id))
        try:
            return await self.story(id, at=at, known=[link.entry for link in verifier.links]), chain
        except InvalidJournal as error:
            raise InvalidJournal(" ".join([str(error), *(finding.message for finding in chain.findings)])) from None

    async def story(self, id: str, *, at: int | None = None, known: Sequence[Entry] = ()) -> Story:
        """A run's whole past, and the run as it stood at the entry `at`. `known` are its first entries."""

        def read(reader: Reader) -> Any:
            return require_run(reader, id), [*known, *reader.entries(id, after=len(known))], reader.inbox(id)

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
        return [as_batch(await self.inspect(row.id)) for row in rows]

    async def count_rows(self, run: Run[Any], causes: slice) -> None:
        await recount(self._host, run, causes)


def as_batch(run: Run[Any]) -> Batch:
    history = history_of(run)
    spec = msgspec.json.decode(history.created.input, type=dict[str, PassSpec])["spec"]
    return Batch(run, spec, msgspec.json.decode(history.progress, type=Tally | None))

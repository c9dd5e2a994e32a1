"""Requests as the dashboard shows them: each with its run, its answer if it has one, and what will follow from that."""

from collections.abc import Sequence
from typing import NamedTuple

from jalon.journal.format.entries import BatchRow, RequestAnswered, RequestOpened
from jalon.journal.queries import requests
from jalon.journal.queries.requests import Place
from jalon.journal.store.reader import Reader
from jalon.statemachine.browsing.obstacles import NoteBook, Obstacles
from jalon.statemachine.core.views.run import RunSummary, is_answerable


class Card(NamedTuple):
    """`state` is open, answered, expired or withdrawn. For a batch's row, `pass_id` is that batch's latest pass."""

    place: Place
    opened: RequestOpened
    state: str
    answer: RequestAnswered | None
    run: RunSummary
    row: BatchRow | None = None
    pass_id: str = ""
    obstacle: str = ""


def read_cards(reader: Reader, places: Sequence[Place], notes: NoteBook, now: int) -> list[Card]:
    found = requests.at_places(reader, places)
    run_ids = list({request.run_id for request in found.values()})
    rows, creations = {row.id: row for row in reader.runs_among(run_ids)}, reader.creations(run_ids)
    obstacles, cards = Obstacles(reader, notes, now), []
    for place, request in found.items():
        row, created = rows[request.run_id], creations.get(request.run_id)
        run, latest = RunSummary.of(row, now), obstacles.latest_pass(row.batch) if row.batch else None
        state = "expired" if request.state == "open" and not is_answerable(request.opened, now) else request.state
        batch = (created.row if created else None, latest.id if latest else "")
        obstacle = obstacles.after_answer(request, row, run, created)
        cards.append(Card(place, request.opened, state, request.answer, run, *batch, obstacle))
    return cards

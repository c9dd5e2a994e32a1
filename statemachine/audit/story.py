"""All that can be told of one run, from one reading of its entries."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jalon.journal.errors import InvalidJournal
from jalon.journal.format.entries import Entry
from jalon.journal.rows import InboxMessage, RunRow
from jalon.statemachine.agents.transcripts import Scribe, Transcript
from jalon.statemachine.audit.places import data_by_path
from jalon.statemachine.audit.spans import Mark, Span, Tracer
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.views.events import Event, EventFormatter, concerns
from jalon.statemachine.core.views.run import Run


@dataclasses.dataclass(frozen=True)
class Story:
    """`run`, `entries`, `transcripts` and `data` stop at the entry `at`, if there is one. The rest never does.

    `data` has that of each declared machine, by path. `last_us` is the present, or the end of a run that has ended.
    """

    run: Run[Any]
    at: int | None
    size: int
    entries: list[Entry]
    last_event: Event
    transcripts: list[Transcript]
    data: dict[str, Any]
    spans: list[Span]
    marks: list[Mark]
    last_us: int

    def entries_of(self, machine: str) -> Sequence[int]:
        """The numbers of the entries about a machine, given by name or path, or of all."""
        formatter, found = EventFormatter(), []
        for entry in self.entries if machine else ():
            formatter.skip(entry)
            path, record = formatter.machine_of(entry)
            if concerns(path, record.shown_name, machine):
                found.append(formatter.seq)
        return found if machine else range(1, len(self.entries) + 1)

    def events(self, seqs: Sequence[int]) -> list[Event]:
        """Only these are put in words, since a long run has many more than a page shows."""
        formatter, wanted, told = EventFormatter(), set(seqs), []
        for seq, entry in enumerate(self.entries[: max(wanted, default=0)], 1):
            if seq in wanted:
                told.append(formatter.tell(entry))
            else:
                formatter.skip(entry)
        return told


def tell_story(row: RunRow, entries: list[Entry], inbox: list[InboxMessage], now: int, at: int | None) -> Story:
    if at is not None and not 1 <= at <= len(entries):
        raise InvalidInput(f"Run {row.id} has no entry {at}: its entries go from 1 to {len(entries)}.")
    formatter, scribe, tracer = EventFormatter(), Scribe(), Tracer()
    shown = entries[:at]
    try:
        for entry in shown[:-1]:
            formatter.skip(entry)
            scribe.note(entry, formatter.history)
        last = formatter.tell(shown[-1])
        scribe.note(shown[-1], formatter.history)
        history = formatter.history
        # An answer counts from the moment that it is accepted, before its owner has journaled it.
        unread = [item.message for item in inbox]
        for message in unread if at is None else ():
            history.apply(message)
        for entry in (*entries, *unread):
            tracer.tell(entry)
    except (LookupError, AssertionError, AttributeError, ValueError):
        raise InvalidJournal(
            f"Run {row.id} is damaged: its entries don't follow from each other. Find where with `jalon verify`."
        ) from None
    if row.owner and not row.is_owned:
        tracer.note_death()
    # In the past it is taken as owned: a machine that was running then is shown running, not interrupted.
    run: Run[Any] = Run(
        row.id, history, row.head, is_owned=row.is_owned or at is not None, now=entries[at - 1].at if at else now
    )
    data = data_by_path(history)
    has_ended = row.state in ("done", "error") or (row.state == "running" and not row.is_owned)
    last_us = max(0 if has_ended else now, *(entry.at for entry in (*entries, *unread)))
    return Story(run, at, len(entries), shown, last, scribe.transcripts(), data, tracer.spans, tracer.marks, last_us)

"""Refuses a signal whose value fits none of the waits for it, without reading the whole run each time."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Final

from msgspec import Raw

from jalon.journal.format.entries import SignalAwaited
from jalon.journal.store.reader import Reader
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.engine.inbox import schema_problem
from jalon.statemachine.core.engine.lookup import require_run
from jalon.statemachine.core.errors import Refused
from jalon.statemachine.core.state.history import History, fold
from jalon.statemachine.core.state.records import SignalRecord, walk
from jalon.statemachine.core.text import excerpt

_RUNS_REMEMBERED: Final = 10_000

Schemas = defaultdict[str, set[bytes]]


class SignalChecker:
    """Call it on the journal's reading thread."""

    def __init__(self) -> None:
        # For each run: how far it has been read, and the schemas of every wait that may have been open by then.
        self._seen: dict[str, tuple[int, Schemas]] = {}

    def check(self, reader: Reader, run_id: str, name: str, value: Raw) -> None:
        row, given = require_run(reader, run_id), JSON.load(value)
        if run_id in self._seen:
            seq, schemas = self._seen[run_id]
            entries = reader.entries(run_id, after=seq)
            self._note(run_id, row.seq, schemas, [entry for entry in entries if isinstance(entry, SignalAwaited)])
            # Then it doesn't matter which of them are still open.
            if not any(schema_problem(given, JSON.load(schema)) for schema in schemas.get(name, ())):
                return
        history = fold(reader.recent(row).entries, compact=True)
        waits = list(_unmet_waits(history))
        self._note(run_id, row.seq, defaultdict(set), waits)
        live = (wait for wait in waits if history.machines[wait.path].state in ("running", "waiting"))
        wanted = [wait.schema for wait in live if wait.name == name]
        problems = [schema_problem(given, JSON.load(schema)) for schema in wanted]
        if problems and all(problems):
            raise Refused(f"That doesn't fit the signal {name!r}: {problems[0]}. Its schema is {excerpt(wanted[0])}.")

    def _note(self, run_id: str, seq: int, schemas: Schemas, waits: list[SignalAwaited]) -> None:
        for wait in waits:
            schemas[wait.name].add(bytes(wait.schema))
        self._seen.pop(run_id, None)
        self._seen[run_id] = seq, schemas
        if len(self._seen) > _RUNS_REMEMBERED:
            del self._seen[next(iter(self._seen))]


def _unmet_waits(history: History) -> Iterator[SignalAwaited]:
    for wait in walk(history.root):
        if isinstance(wait, SignalRecord) and wait.number is None and not wait.expired:
            yield wait.awaited

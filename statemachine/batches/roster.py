"""Which run stands for each row of a file, and where that run stands."""

from collections.abc import Iterable, Iterator
from typing import Final, get_args

from msgspec import Struct

from jalon.journal.format.entries import Reason, State
from jalon.journal.queries.batches import KnownRow
from jalon.journal.search import cause_of
from jalon.statemachine.batches.plan import MOST_LISTED, Item, Plan
from jalon.statemachine.core.frontend import to_nanos

# A report goes into the journal, so it lists only so many. The rows have them all.
MOST_CAUSES: Final = 50


class Entrant(Struct, gc=False):
    """A row's latest run. `generation` counts the runs that its key had before."""

    key: str
    content: str
    generation: int = 0
    state: State = "pending"
    reason: Reason | None = None
    error: str | None = None
    exists: bool = False
    is_pruned: bool = False
    changed_at: int = 0
    # Rows of the file that it stands for: none once removed, several if they are the same.
    rows: int = 0
    is_outdated: bool = False
    cost_nanos: int = 0
    # It is parked at a limiter.
    is_queued: bool = False


class Cause(Struct, omit_defaults=True):
    """Failures that are alike, with the first of them. `line` is 0 if it is not known.

    `run` is empty if these rows failed before they could be given one.
    """

    count: int
    error: str
    line: int
    run: str

    @property
    def digest(self) -> str:
        return cause_of(self.error)


class Tally(Struct, omit_defaults=True):
    """How a pass stands. `ran` counts the rows that this process has worked on since `since`.

    `queued` counts the waiting rows that are parked at a limiter. `cost` is that of all the batch's passes.
    `runless` counts the failed rows that have no run. With `is_one_to_one`, each run stands for exactly one row.
    """

    counts: dict[str, int]
    ran: int = 0
    since: int = 0
    causes: list[Cause] = []
    outdated: int = 0
    outdated_lines: list[int] = []
    repeated: int = 0
    invalid: int = 0
    removed_unfinished: int = 0
    queued: int = 0
    cost: float = 0
    runless: int = 0
    is_one_to_one: bool = False
    # Never stored: the pass that has taken over, and whether the rows have left this one's failure out of date.
    later_pass: str = ""
    has_moved_on: bool = False

    @property
    def is_finished(self) -> bool:
        return not any(self.counts[state] for state in ("pending", "running", "waiting"))


class Roster:
    def __init__(self, batch: str, known: Iterable[KnownRow], plan: Plan, queued: Iterable[str]) -> None:
        self._batch = batch
        self._plan = plan
        self.counts: dict[str, int] = dict.fromkeys(get_args(State), 0)
        self.entrants: dict[str, Entrant] = {}
        # Of every run that the batch has had, even those that were replaced or pruned.
        self.cost_nanos = 0
        for row in known:
            entrant = Entrant(*_parts(row.id), row.state, row.reason, row.error, True, row.is_pruned, row.updated_at)
            self.charge(entrant, row.cost)
            if entrant.generation >= self.entrants.get(entrant.key, entrant).generation:
                self.entrants[entrant.key] = entrant
        for item in plan:
            if not item.problem:
                entrant = self.entrants.setdefault(item.key, Entrant(item.key, item.content))
                entrant.rows += 1
                entrant.is_outdated = entrant.content != item.content
                self.counts[entrant.state] += 1
        self.is_one_to_one = not any(it.rows != 1 or it.generation or it.is_outdated for it in self.entrants.values())
        self.queued = 0
        for entrant in filter(None, map(self.find, queued)):
            self.move(entrant, entrant.state, entrant.reason, entrant.error, is_queued=True)

    def run_id(self, entrant: Entrant) -> str:
        """Made from what identifies the row, so that two passes can't make two runs of it."""
        suffix = f"_{entrant.generation}" if entrant.generation else ""
        return f"{self._batch}_{entrant.key}_{entrant.content}{suffix}"

    def find(self, run_id: str) -> Entrant | None:
        key, content, generation = _parts(run_id)
        entrant = self.entrants.get(key)
        return entrant if entrant and (entrant.content, entrant.generation) == (content, generation) else None

    def is_done(self, run_id: str) -> bool:
        return (entrant := self.find(run_id)) is not None and entrant.state == "done"

    def rows_for(self, run_id: str) -> int:
        """How many of the file's rows a run stands for."""
        return entrant.rows if (entrant := self.find(run_id)) else 0

    def move(
        self,
        entrant: Entrant,
        state: State,
        reason: Reason | None = None,
        error: str | None = None,
        *,
        is_queued: bool = False,
    ) -> None:
        is_queued &= state == "waiting"
        self.queued += (is_queued - entrant.is_queued) * entrant.rows
        self.counts[entrant.state] -= entrant.rows
        self.counts[state] += entrant.rows
        entrant.state, entrant.reason, entrant.error, entrant.is_queued = state, reason, error, is_queued

    def charge(self, entrant: Entrant, cost: float) -> None:
        """`cost` is all that the row's run has spent. It may come from a read that is out of date."""
        if cost and (more := to_nanos(cost) - entrant.cost_nanos) > 0:
            entrant.cost_nanos += more
            self.cost_nanos += more

    def renew(self, entrant: Entrant, item: Item) -> None:
        """The row has changed, and is to have a new run."""
        entrant.content, entrant.generation = item.content, entrant.generation + 1
        entrant.exists = entrant.is_pruned = entrant.is_outdated = False
        entrant.cost_nanos = 0

    def tally(self) -> Tally:
        """The counts with all that a final report needs. This reads every row of the plan."""
        tally = Tally(dict(self.counts))
        for item in self._plan:
            entrant = self.entrants.get(item.key)
            tally.invalid += entrant is None
            if entrant and entrant.is_outdated:
                tally.outdated += 1
                tally.outdated_lines += [item.line] * (tally.outdated <= MOST_LISTED)
        if any(entrant.state == "error" for entrant in self.entrants.values()):
            tally.causes = _commonest_causes(self._failures())
            tally.runless = sum(it.rows for it in self.entrants.values() if it.state == "error" and not it.exists)
        tally.repeated = sum(entrant.rows - 1 for entrant in self.entrants.values() if entrant.rows)
        unfinished = ("running", "waiting")
        tally.removed_unfinished = sum(not e.rows and e.state in unfinished for e in self.entrants.values())
        return tally

    def _failures(self) -> Iterator[tuple[str, str, int]]:
        for item in self._plan:
            if (entrant := self.entrants.get(item.key)) and entrant.state == "error":
                yield self.run_id(entrant) if entrant.exists else "", (entrant.error or "")[:500], item.line


def _commonest_causes(failures: Iterable[tuple[str, str, int]]) -> list[Cause]:
    """Group failed rows, each a run's id, an error and a line, by what is left of the error without its particulars."""
    causes: dict[tuple[str, bool], Cause] = {}
    for run_id, error, line in failures:
        causes.setdefault((cause_of(error), bool(run_id)), Cause(0, error, line, run_id)).count += 1
    return sorted(causes.values(), key=lambda cause: -cause.count)[:MOST_CAUSES]


def _parts(run_id: str) -> tuple[str, str, int]:
    _, _, key, content, *generation = run_id.split("_")
    return key, content, int(generation[0]) if generation else 0

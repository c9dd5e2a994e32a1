"""What keeps a run from going on, after an answer or a resume, in words for the person who is about to give one."""

import functools
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from jalon.journal.errors import JournalError
from jalon.journal.format import entries as e
from jalon.journal.queries import batches
from jalon.journal.rows import RequestRow, RunRow
from jalon.journal.store.reader import Reader
from jalon.statemachine.browsing.code import why_unloadable
from jalon.statemachine.core.engine.lookup import fold_snapshot
from jalon.statemachine.core.errors import Refused
from jalon.statemachine.core.state import decisions, records
from jalon.statemachine.core.state.history import History
from jalon.statemachine.core.views.run import Run, RunSummary, history_of, label_of

_RUNS_REMEMBERED: Final = 1000
_ERROR_CHARACTERS: Final = 300


class Ending(NamedTuple):
    """What has ended a group or, unless `is_certain`, may end it. A resume can undo one that is not `for_good`."""

    branch: str
    what: str
    is_certain: bool
    for_good: bool


class Notes(NamedTuple):
    """What a run's history has that its row lacks."""

    # By their group's path.
    endings: dict[str, Ending]
    doubtful_steps: list[str]
    deadline: int | None
    # By a request's id: the last step that its machine began after it, and the request that replaced it.
    followed_by: dict[str, str]
    asked_again: dict[str, str]


_NO_NOTES: Final = Notes({}, [], None, {}, {})


class NoteBook(dict[tuple[str, bytes, int], Notes]):
    """A long run takes a while to read, and pages ask each second."""

    def of(self, reader: Reader, row: RunRow) -> Notes:
        # An answer that waits in the inbox has closed its request, but not moved the head.
        if (key := (row.id, row.head, row.open_requests)) not in self:
            history = fold_snapshot(reader.recent(row))
            doubtful = [step.intent.name for step in history.unsettled.values() if step.intent.effect == "once"]
            self[key] = Notes(
                dict(_endings(history)), list(dict.fromkeys(doubtful)), history.deadline, *_sequels(history)
            )
            if len(self) > _RUNS_REMEMBERED:
                del self[next(iter(self))]
        return self[key]


def _branches_around(path: str) -> Iterator[tuple[str, str]]:
    """The path of each group that a machine is in, with that of its branch there."""
    while path:
        above, _, place = path.rpartition("/")
        if "." in place:
            yield path.rpartition(".")[0], path
        path = above


def _endings(history: History) -> Iterator[tuple[str, Ending]]:
    groups = {
        records.child_path(group.opened.path, group.opened.position): group
        for group in records.walk(history.root)
        if isinstance(group, records.GroupRecord) and group.opened.kind not in records.INLINE_GROUPS
    }
    for answer in records.unread_answers(history.root):
        around = _branches_around(history.requests[answer.id].opened.path) if answer.verdict == "denied" else ()
        what = f"{answer.by} denied {answer.id}"
        yield from ((group, Ending(branch, what, False, True)) for group, branch in around if group in groups)
    for path, group in groups.items():
        if group.decided is not None:
            branch = group.branches[group.decided]
            failure = branch.failure
            what = failure.describe()[:_ERROR_CHARACTERS] if failure else f"{branch.name} won the race"
            yield path, Ending(branch.path, what, True, not failure or failure.stands)


def _sequels(history: History) -> tuple[dict[str, str], dict[str, str]]:
    followed_by, asked_again = {}, {}
    last_steps: dict[str, tuple[int, str]] = {}
    for path in {request.opened.path for request in history.requests.values()} & history.machines.keys():
        for position, operation in history.machines[path].operations.items():
            for step in records.walk(operation):
                if isinstance(step, records.StepRecord):
                    last_steps[path] = position, step.intent.name
    for id, request in history.requests.items():
        opened, machine = request.opened, history.machines.get(request.opened.path)
        position, name = last_steps.get(opened.path, (-1, ""))
        if position > opened.position:
            followed_by[id] = name
        now = machine.operations.get(opened.position) if machine and request.answer else None
        if isinstance(now, records.RequestRecord) and now.opened.id != id:
            asked_again[id] = now.opened.id
    return followed_by, asked_again


class Obstacles:
    """For one snapshot of the journal."""

    def __init__(self, reader: Reader, notes: NoteBook, now: int) -> None:
        self._reader = reader
        self._now = now
        self._notes = notes
        self.latest_pass = functools.cache(lambda batch: batches.latest_pass(reader, batch))
        self._has_workers = functools.cache(lambda: reader.coordinator.count_workers() > 0)

    def after_answer(self, request: RequestRow, row: RunRow, run: RunSummary, created: e.RunCreated | None) -> str:
        """Why nothing will follow from an answer to this request, or may not. Empty if nothing is in the way."""
        is_halted = run.state == "error" and run.reason != "interrupted"
        error = f" {(run.error or '')[:_ERROR_CHARACTERS]}".rstrip()
        opened, around = request.opened, list(_branches_around(request.opened.path))
        try:
            # Most requests are open, in no group, and in a run that waits for nothing else. Its row says all.
            is_plain = not (around or run.is_ready or (request.answer and opened.kind == "question"))
            notes = _NO_NOTES if is_plain else self._notes.of(self._reader, row)
        except JournalError as damage:
            # One damaged run must not take the whole page with it.
            return str(damage)
        found = [it for group, branch in around if (it := notes.endings.get(group)) and it.branch != branch]
        ending = max(found, key=lambda each: each.is_certain, default=None)
        if again := notes.asked_again.get(opened.id):
            return f"The run could not use this answer, and has asked again, as {again}."
        if ending and ending.is_certain and (ending.for_good or row.final or not is_halted):
            if step := notes.followed_by.get(opened.id):
                return f"This branch went on as far as the step {step}. Then its group ended: {ending.what}"
            return f"Nothing more follows in this branch, since its group has ended: {ending.what}"
        if row.final:
            is_expected = run.state == "done" or (request.answer and request.answer.verdict == "denied")
            return "" if is_expected else f"Nothing more follows, since the run is over ({run.label}).{error}"
        if is_halted:
            return f"Nothing follows until someone resumes the run, which has halted ({run.label}).{error}"
        if row.is_owned:
            return ""
        if row.has_cancel and run.is_ready:
            return "Nothing more follows, since the run has been cancelled."
        if notes.deadline and notes.deadline <= self._now:
            return "Nothing follows until someone gives the run more time, since its time-out has passed."
        if row.batch and (halted := self._halted_pass(row.batch)):
            return f"Nothing follows until someone resumes its batch, which has halted ({halted})."
        if why := self.of_code(row, created):
            return f"Nothing follows here until the run's code can be loaded: {why}."
        if ending:
            return f"{ending.what}, in the same group. Unless the workflow handles that, this branch ends with it."
        return ""

    def _halted_pass(self, batch: str) -> str:
        """Workers go on with the rows of a pass that has only failed, or was interrupted."""
        latest = self.latest_pass(batch)
        is_halted = latest and latest.reason not in (None, "failed", "interrupted")
        return label_of(latest.state, latest.reason) if latest and is_halted else ""

    def of_code(self, row: RunRow, created: e.RunCreated | None) -> str:
        """A worker on another machine may have code that this one lacks."""
        return "" if row.served or created is None or self._has_workers() else why_unloadable(created)

    def to_resume(self, run: Run[Any], row: RunRow) -> str:
        """Why a resume would be refused. Empty if nothing is known to be in the way."""
        history = history_of(run)
        if why := "" if row.served else why_unloadable(history.created):
            return f"It can't be resumed here until its code can be loaded: {why}."
        if (batch := history.created.pass_of) and (latest := self.latest_pass(batch)) and latest.id != run.id:
            return f"It can't be resumed, since the pass {latest.id} has taken over."
        try:
            decisions.retry_run(history, source_changed=False)
        except Refused as refusal:
            # With changed code, a handler that failed is run again, and that can't be known from here.
            return "" if history.root.cause and history.root.cause.handled else f"It can't be resumed. {refusal}"
        return ""

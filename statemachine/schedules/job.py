"""What a schedule holds, and when that makes it due. Its checkpoints store these structs, so their fields stay."""

from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from jalon.journal.format.entries import LimitValues, RunCreated, Target
from jalon.journal.queries import scheduled
from jalon.journal.rows import RunRow
from jalon.specs.timing import Timing


class Launch(Struct, frozen=True, omit_defaults=True):
    """A call as its runs record it, so that starting one loads none of its code. `input` is JSON."""

    workflow: str
    target: Target
    cwd: str
    input: str
    digest: str
    source: str
    notes: str | None = None
    notes_digest: str | None = None


class JobSettings(Struct, frozen=True, omit_defaults=True):
    """All that an edit can change. `maker` names the agent that made it, if one did."""

    launch: Launch
    timing: Timing
    is_paused: bool = False
    timeout_us: int | None = None
    limits: LimitValues = {}
    max_runs_per_day: int | None = None
    maker: str = ""
    is_paused_by_maker: bool = False
    # What its agent keeps from one run to the next, by name.
    notes: dict[str, str] = {}


class Progress(Struct, frozen=True, omit_defaults=True):
    """`due_at` is None once no time is left. With `look_at`, nothing can start before then."""

    due_at: int | None
    look_at: int | None = None
    runs: int = 0
    runs_today: int = 0
    day_ends_at: int = 0


class Edit(Struct, frozen=True, omit_defaults=True):
    """With no `due_at`, the next time stays. `runs` counts a run that was started out of turn."""

    terms: JobSettings
    due_at: int | None = None
    runs: int = 0


class ScheduledJob(Struct, frozen=True, omit_defaults=True):
    """`origin` is the key of the step that made it, if one did. `turns` counts the wakes of this generation."""

    name: str
    terms: JobSettings
    progress: Progress
    created_at: int
    generation: int
    origin: str = ""
    turns: int = 0

    @property
    def key(self) -> str:
        return key_of(self.name)

    @property
    def next_run_id(self) -> str:
        return scheduled.slot_id(self.key, self.generation, self.progress.runs + 1)

    def edited(self, sent: Any) -> "ScheduledJob":
        try:
            edit = msgspec.convert(sent, Edit)
        except msgspec.ValidationError:
            # Anyone may signal a run. What is no edit changes nothing.
            return self
        progress = replace(self.progress, due_at=edit.due_at or self.progress.due_at, look_at=None)
        progress = replace(progress, runs=max(progress.runs, edit.runs))
        return replace(self, terms=edit.terms, progress=progress)

    def coming(self, previous: RunRow | None, now: int) -> int | None:
        """When the next run is due, as things stand. The times that pass during a run are skipped."""
        timing, cap, progress = self.terms.timing, self.terms.max_runs_per_day, self.progress
        due = progress.due_at
        if due is not None and previous and timing.kind != "at":
            end = previous.updated_at if is_over(previous) else now
            if timing.kind == "every" or due <= end:
                later = timing.after(end)
                due = later and max(due, later)
        if due is not None and cap is not None and progress.runs_today >= cap and due < progress.day_ends_at:
            return timing.after(progress.day_ends_at - 1) if timing.kind == "cron" else progress.day_ends_at
        return due

    def after_starting(self, at: int) -> Progress:
        timing, was = self.terms.timing, self.progress
        today = was.runs_today if at < was.day_ends_at else 0
        return Progress(timing.after(at), None, was.runs + 1, today + 1, timing.end_of_day(at))

    def creation(self, parent: str, nonce: str, now: int) -> RunCreated:
        """The first entry of its next run."""
        terms, launch = self.terms, self.terms.launch
        given = (launch.workflow, launch.target, launch.cwd, Raw(launch.input.encode()), launch.digest)
        made = RunCreated(*given, nonce, launch.source, self.name, terms.limits, terms.timeout_us, parent, at=now)
        if launch.notes:
            made.notes = Raw(launch.notes.encode())
        made.notes_digest = launch.notes_digest
        return made


def key_of(name: str) -> str:
    return sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]


def is_over(row: RunRow) -> bool:
    """Whether only a person could make it go on. A worker takes up a run that was interrupted."""
    return row.has_ended and not row.is_owned

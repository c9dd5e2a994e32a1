"""Adds, changes and lists schedules. Each change is one transaction, and holds even if no worker is running."""

import re
import secrets
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from jalon.common.accounts import system_user
from jalon.common.times import SECOND
from jalon.common.wording import wall_time
from jalon.journal.format.entries import NULL, SignalSent
from jalon.journal.queries import scheduled
from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store
from jalon.specs.orders import read_order
from jalon.specs.timing import Timing, read_time, read_timing
from jalon.statemachine.core.frontend import LIMIT_NAMES, Call, Duration, InvalidInput, Limits, Refused, to_microseconds
from jalon.statemachine.core.runs import (
    RESERVED_US,
    ClaimOptions,
    Clock,
    Host,
    describe_run,
    request_cancel,
    require_workflow,
)
from jalon.statemachine.schedules import workflow
from jalon.statemachine.schedules.job import Edit, JobSettings, Launch, Progress, ScheduledJob, is_over, key_of
from jalon.statemachine.schedules.status import ScheduleView, preview, read_schedule, run_json

Shown = dict[str, Any]
# In the class, `list` is a method.
Listed = list[Shown]
Times = list[str]

MAX_LISTED: Final = 10_000
MAX_NOTES_CHARACTERS: Final = 20_000


class UnknownSchedule(InvalidInput):
    pass


class Schedules:
    """`when` is `every 5m`, `at 2030-06-01T09:00` or a cron expression, in the zone `tz`, by default UTC.

    Every method returns plain JSON values. `maker` names an agent: it then sees only the schedules that it made,
    and can lower their limits but not raise them. Edits are recorded as made by `by`, the maker or the system user.
    """

    def __init__(self, host: Host, maker: str = "", *, by: str = "") -> None:
        self._host = host
        self._maker = maker
        self._by = by or maker or system_user()

    @staticmethod
    def shell(command: str) -> Call[str]:
        """Return a call that you can schedule, which runs a command in bash and returns its output."""
        from jalon.statemachine.schedules.shell import shell_call

        return shell_call(command)

    @staticmethod
    def next(when: str, *, tz: str | None = None, after: str | None = None, count: int = 5) -> Times:
        """Return the next times at which a schedule would fire, in ISO 8601. This needs no journal."""
        _check_count("The number of times", count)
        with _as_invalid_input():
            timing = read_timing(when, tz)
            moment = Clock().now() if after is None else read_time(after, timing.zone)
        times: Times = []
        while len(times) < count and (found := timing.after(moment)) is not None and timing.local(found).year < 9000:
            times.append(timing.local(moment := found).isoformat(timespec="seconds"))
        return times

    async def add(
        self,
        name: str,
        call: Call[Any],
        when: str,
        *,
        tz: str | None = None,
        timeout: Duration | None = None,
        limits: Limits | None = None,
        max_runs_per_day: int | None = None,
        origin: str = "",
    ) -> Shown:
        """Have workers run `call`, in its working directory, at those times. A served workflow is run by its engines.

        A name that is taken is an error. A step passes its key as `origin`, so that its retry finds what it added.
        """
        launch = _launch_of(self._host, call)
        _check_name(name)
        if max_runs_per_day == 0:
            raise InvalidInput("With 0 runs a day it would never run. Give 1 or more, or leave that out.")
        with _as_invalid_input():
            terms = JobSettings(launch, read_timing(when, tz), maker=self._maker)
        terms = _bounded(terms, timeout, limits, max_runs_per_day)
        key = key_of(name)

        def add(store: Store) -> None:
            now, latest = self._host.now(), scheduled.latest_schedule(store, key)
            known = latest and read_schedule(store, latest)
            if known and origin and known.job.origin == origin:
                return
            slots = [slot.id.rpartition("_")[0] for slot in scheduled.latest_slots(store, key, 1)]
            generation = 1 + max((int(id.rpartition("_")[2]) for id in ([latest.id] if latest else slots)), default=0)
            while store.pruned_run(scheduled.schedule_id(key, generation)):
                generation += 1
            job = ScheduledJob(name, terms, Progress(_first_time(terms.timing, now)), now, generation, origin)
            if known or not workflow.record(store, job, now):
                raise InvalidInput(f"There is already a schedule {name}. Update it, or choose another name.")

        await self._host.transact(add)
        return await self.show(name)

    async def update(
        self,
        name: str,
        call: Call[Any] | None = None,
        when: str | None = None,
        *,
        tz: str | None = None,
        timeout: Duration | None = None,
        limits: Limits | None = None,
        max_runs_per_day: int | None = None,
        without_limits: Collection[str] = (),
    ) -> Shown:
        """Change only what is given. A paused schedule stays paused, and the next time moves only with the timing.

        A `timeout` or `max_runs_per_day` of 0 removes that bound. `without_limits` names limits to remove.
        """
        if any(limit not in LIMIT_NAMES for limit in without_limits):
            raise InvalidInput(f"without_limits is a list of names among: {', '.join(LIMIT_NAMES)}.")
        root = None if call is None else require_workflow(call)
        launch = root and _launch_of(self._host, root)

        def update(view: ScheduleView, now: int) -> Edit:
            was = view.job.terms
            with _as_invalid_input():
                timing = read_timing(was.timing.text if when is None else when, was.timing.zone if tz is None else tz)
            kept = {limit: most for limit, most in was.limits.items() if limit not in without_limits}
            terms = _bounded(replace(was, timing=timing, limits=kept), timeout, limits, max_runs_per_day)
            if self._maker:
                terms = _no_looser_than(was, terms)
            if root and launch:
                terms = replace(terms, launch=replace(launch, cwd=root.cwd or was.launch.cwd), maker=self._maker)
            return Edit(terms, None if timing.is_same(was.timing) else _first_time(timing, now))

        return await self._edit(name, update)

    async def pause(self, name: str) -> Shown:
        """Start no more runs. A run that has already started continues."""

        def pause(view: ScheduleView, now: int) -> Edit:
            terms = _require_uncompleted(view, now)
            is_makers = bool(self._maker) and not _is_held_by_a_person(view)
            return Edit(replace(terms, is_paused=True, is_paused_by_maker=is_makers))

        return await self._edit(name, pause)

    async def resume(self, name: str) -> Shown:
        """Start runs again. Times that passed during the pause are skipped, except the one time of an `at`."""

        def resume(view: ScheduleView, now: int) -> Edit:
            terms = _require_uncompleted(view, now)
            if self._maker and _is_held_by_a_person(view):
                raise Refused(f"A person has paused the schedule {name}, and only a person can resume it.")
            due_at = _first_time(terms.timing, now) if terms.is_paused and terms.timing.kind != "at" else None
            return Edit(replace(terms, is_paused=False, is_paused_by_maker=False), due_at)

        shown = await self._edit(name, resume)
        if shown["status"] != "error":
            return shown
        await self._host.resume(shown["id"], ClaimOptions("resume"))
        return await self.show(name)

    async def run(self, name: str) -> str:
        """Record a run of it now, even if it is paused, and return that run's id. A worker or `resume` runs it.

        It is refused while the last run is unfinished. The set times stay, but an interval counts from its end.
        """

        def start(store: Store) -> str:
            view, now = self._require(store, name), self._host.now()
            job, previous = view.job, view.previous
            if previous and not is_over(previous):
                raise Refused(f"The last run of {name}, {previous.id}, is unfinished. Resume it or cancel it first.")
            created = replace(job.creation(view.row.id, secrets.token_hex(16), now), reserved_until=now + RESERVED_US)
            if store.create(job.next_run_id, created, own=False) is None:
                raise Refused(f"The schedule {name} is starting a run at this moment.")
            self._post(store, view, Edit(job.terms, runs=job.progress.runs + 1))
            return job.next_run_id

        return await self._host.send(start)

    async def note(self, name: str, title: str, text: str) -> Shown:
        """Keep a note that the schedule's agent is shown at each run. An empty text deletes it."""

        def note(view: ScheduleView, now: int) -> Edit:
            notes = {key: it for key, it in (view.job.terms.notes | {title: text}).items() if it}
            if (size := sum(map(len, [*notes, *notes.values()]))) > MAX_NOTES_CHARACTERS:
                raise InvalidInput(
                    f"The notes would have {size:,} characters, past the limit of {MAX_NOTES_CHARACTERS:,}. "
                    "Shorten this one, or delete another."
                )
            return Edit(replace(view.job.terms, notes=notes))

        return await self._edit(name, note)

    async def remove(self, name: str) -> Shown:
        """End the schedule. Its runs stay in the journal, and a run that has already started continues."""
        shown = await self.show(name)
        try:
            await request_cancel(self._host, shown["id"], clean_up=False, note="The schedule was removed.")
        except Refused:
            if (await self.show(name))["id"] == shown["id"]:
                raise
        # A new generation's run may have replaced it meanwhile.
        successor = await self._host.read(lambda reader: self._find(reader, key_of(name)))
        if successor and successor.row.id != shown["id"]:
            return await self.remove(name)
        return shown | {"status": "removed", "nextAt": None}

    async def list(self) -> Listed:
        """Return all schedules, sorted by name, with previews in place of long texts."""

        def read(reader: Reader) -> Listed:
            keys = {row.id.split("_")[1] for row in scheduled.unended_schedules(reader)}
            found = filter(None, (self._find(reader, key) for key in keys))
            return [view.to_json(self._host.now(), whole=False) for view in found]

        return sorted(await self._host.read(read), key=lambda shown: shown["name"])

    async def show(self, name: str) -> Shown:
        """Return one schedule in full, with its last run's result."""
        view = await self._host.read(lambda reader: self._require(reader, name))
        shown = view.to_json(self._host.now(), whole=True)
        if view.previous:
            run = (await self._host.inspect(view.previous.id)).to_json()
            shown["lastRun"] |= {"result": run["result"], "error": run["error"]}
        return shown

    async def runs(self, name: str, *, limit: int = 20) -> Listed:
        """Return a schedule's latest runs, newest first, even if it was removed. Each has a `preview` of its result."""
        _check_count("The number of runs", limit)

        def read(reader: Reader) -> Listed:
            rows = scheduled.latest_slots(reader, key_of(name), limit)
            if self._maker or not (rows or scheduled.latest_schedule(reader, key_of(name))):
                self._require(reader, name)
            return [run_json(row, self._host.now()) for row in rows]

        listed = await self._host.read(read)
        for shown in listed:
            result = (await self._host.inspect(shown["id"])).to_json()["result"] if shown["state"] == "done" else None
            text = result if result is None or isinstance(result, str) else msgspec.json.encode(result).decode()
            shown["preview"] = text and preview(text)
        return listed

    async def _edit(self, name: str, make: Callable[[ScheduleView, int], Edit]) -> Shown:
        def edit(store: Store) -> None:
            view, now = self._require(store, name), self._host.now()
            if (made := make(view, now)) != Edit(view.job.terms):
                self._post(store, view, made)

        await self._host.send(edit)
        return await self.show(name)

    def _post(self, store: Store, view: ScheduleView, edit: Edit) -> None:
        sent = SignalSent(workflow.EDIT, msgspec.Raw(msgspec.json.encode(edit)), self._by, at=self._host.now())
        store.post(view.row, [sent])

    def _find(self, reader: Reader, key: str) -> ScheduleView | None:
        row = None
        # In a transaction `run` locks the row, and a new generation may be recorded while it waits for the lock.
        while (latest := scheduled.latest_schedule(reader, key)) and not (row and row.id == latest.id):
            row = reader.run(latest.id)
        view = row and read_schedule(reader, row)
        return view if view and self._maker in ("", view.job.terms.maker) else None

    def _require(self, reader: Reader, name: str) -> ScheduleView:
        if view := self._find(reader, key_of(name)):
            return view
        if self._maker:
            raise UnknownSchedule(f"You have made no schedule {name!r:.80}. You can manage only your own.")
        raise UnknownSchedule(f"There is no schedule {name!r:.80}. List them with: jalon schedule list")


@contextmanager
def _as_invalid_input() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidInput(str(error)) from None


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.:-]{0,99}", name) or name == "last":
        raise InvalidInput(
            f"{name!r:.80} can't name a schedule. Use up to 100 letters, digits, `_`, `-`, `.` and `:`, "
            "as in nightly-backup; `last` is taken."
        )


def _check_count(what: str, count: int) -> None:
    if type(count) is not int or not 1 <= count <= MAX_LISTED:
        raise InvalidInput(f"{what} must be from 1 to {MAX_LISTED:,}, not {count!r}.")


def _launch_of(host: Host, call: Call[Any]) -> Launch:
    made = describe_run(require_workflow(call), 0, served=host.served)
    if made.target.version or made.target.served_name:
        # Each run takes the version of its own day.
        made.target = replace(made.target, version=None)
    if made.target.kind == "agent":
        with _as_invalid_input():
            if read_order(msgspec.json.decode(made.input)["task"]).is_loop:
                raise ValueError("A schedule already repeats its task, so it can't be a loop. Leave out /loop.")
    given, notes = bytes(made.input).decode(), None if made.notes == NULL else bytes(made.notes).decode()
    return Launch(made.workflow, made.target, made.cwd, given, made.digest, made.source, notes, made.notes_digest)


def _bounded(terms: JobSettings, timeout: Duration | None, limits: Limits | None, per_day: int | None) -> JobSettings:
    if per_day is not None and (type(per_day) is not int or not 0 <= per_day < 2**53):
        raise InvalidInput(f"The most runs a day is a whole number, such as 24, not {per_day!r}.")
    return replace(
        terms,
        timeout_us=terms.timeout_us if timeout is None else to_microseconds(timeout) or None,
        limits=terms.limits | (limits.as_dict() if limits else {}),
        max_runs_per_day=terms.max_runs_per_day if per_day is None else per_day or None,
    )


def _no_looser_than(was: JobSettings, terms: JobSettings) -> JobSettings:
    limits = terms.limits | {name: min(most, (was.limits | terms.limits)[name]) for name, most in was.limits.items()}
    timeout_us = min(filter(None, (was.timeout_us, terms.timeout_us)), default=None)
    return replace(terms, limits=limits, timeout_us=timeout_us)


def _is_held_by_a_person(view: ScheduleView) -> bool:
    terms = view.job.terms
    return (terms.is_paused and not terms.is_paused_by_maker) or view.row.reason == "stopped"


def _first_time(timing: Timing, now: int) -> int:
    if (due := timing.after(now)) is not None:
        return due
    example = timing.local(now + 86400 * SECOND).strftime("%Y-%m-%dT09:00")
    problem = "is in the past" if timing.kind == "at" else "names no time that is still to come"
    advice = f"Give a later one, such as {example}" if timing.kind == "at" else "Write it like '0 9 1 * *'"
    present = wall_time(timing.local(now))
    raise InvalidInput(f"{timing.text!r} {problem}: it is {present} in {timing.zone}. {advice}.")


def _require_uncompleted(view: ScheduleView, now: int) -> JobSettings:
    if view.status(now) == "completed":
        name = view.job.name
        raise Refused(f"The schedule {name} is completed. To run it again, update it with a new time.")
    return view.job.terms

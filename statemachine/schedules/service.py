"""Adding, changing and looking at schedules. Each change is one transaction, and needs no worker."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Final

import msgspec
from msgspec.structs import replace

from jalon.common.accounts import system_user
from jalon.common.times import SECOND
from jalon.common.wording import wall_time
from jalon.journal.format.entries import NULL, SignalSent
from jalon.journal.queries import scheduled
from jalon.specs.orders import read_order
from jalon.specs.timing import Timing, read_time, read_timing
from jalon.statemachine.core.clock import Clock, Duration, optional_microseconds
from jalon.statemachine.core.engine import control, creation
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.owner import ClaimOptions
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.state.budgets import LIMIT_NAMES, Limits
from jalon.statemachine.schedules import workflow
from jalon.statemachine.schedules.job import Edit, Job, Launch, Progress, Terms, key_of
from jalon.statemachine.schedules.status import Standing, preview, read_standing, run_json

if TYPE_CHECKING:
    from jalon.journal.store.reader import Reader
    from jalon.journal.store.store import Store

Shown = dict[str, Any]
# In the class, `list` is a method.
Listed = list[Shown]
Times = list[str]

MAX_LISTED: Final = 10_000


class UnknownSchedule(InvalidInput):
    pass


class Schedules:
    """`when` is `every 5m`, `at 2030-06-01T09:00` or a cron expression, in the zone `tz`, by default UTC.

    Every method gives plain JSON values. With a `maker`, it is that agent's view: of its own schedules alone,
    whose bounds it can only tighten. Edits are recorded in the name `by`, else the maker's, else the account's.
    """

    def __init__(self, host: Host, maker: str = "", *, by: str = "") -> None:
        self._host = host
        self._maker = maker
        self._by = by or maker or system_user()

    @staticmethod
    def shell(command: str) -> Call[str]:
        """A call to schedule, which runs a line in bash and gives its output."""
        from jalon.statemachine.schedules.shell import shell_call

        return shell_call(command)

    @staticmethod
    def next(when: str, *, tz: str | None = None, after: str | None = None, count: int = 5) -> Times:
        """The coming times, in ISO 8601. It needs no journal."""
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
        """Have workers run `call`, in its working directory, at those times.

        A name that is taken is an error, unless it was taken with the same `origin`: a step's key.
        """
        launch = _launch_of(call)
        _check_name(name)
        if max_runs_per_day == 0:
            raise InvalidInput("With 0 runs a day it would never run. Give 1 or more, or leave that out.")
        with _as_invalid_input():
            terms = Terms(launch, read_timing(when, tz), maker=self._maker)
        terms = _bounded(terms, timeout, limits, max_runs_per_day)
        key = key_of(name)

        def add(store: "Store") -> None:
            now, latest = self._host.clock.now(), scheduled.latest_schedule(store, key)
            known = latest and read_standing(store, latest)
            if known and origin and known.job.origin == origin:
                return
            slots = [slot.id.rpartition("_")[0] for slot in scheduled.latest_slots(store, key, 1)]
            generation = 1 + max((int(id.rpartition("_")[2]) for id in ([latest.id] if latest else slots)), default=0)
            while store.pruned_run(scheduled.schedule_id(key, generation)):
                generation += 1
            job = Job(name, terms, Progress(_first_time(terms.timing, now)), now, generation, origin)
            if known or not workflow.record(store, job, now):
                raise InvalidInput(f"There is already a schedule {name}. Update it, or choose another name.")

        await self._host.journal.writer.transact(add)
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
        """Change what is given. A pause stays, and so does the next time unless the timing differs.

        A `timeout` or `max_runs_per_day` of 0 takes that bound away, and `without_limits` the limits that it names.
        """
        if any(limit not in LIMIT_NAMES for limit in without_limits):
            raise InvalidInput(f"without_limits is a list of names among: {', '.join(LIMIT_NAMES)}.")
        root = None if call is None else creation.require_workflow(call)
        launch = root and _launch_of(root)

        def update(standing: Standing, now: int) -> Edit:
            was = standing.job.terms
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
        """Start no more runs. One that has started goes on."""

        def pause(standing: Standing, now: int) -> Edit:
            terms = _unspent(standing, now)
            is_makers = bool(self._maker) and not _is_held_by_a_person(standing)
            return Edit(replace(terms, is_paused=True, is_paused_by_maker=is_makers))

        return await self._edit(name, pause)

    async def resume(self, name: str) -> Shown:
        """Go on from now: the times that passed during the pause are not made up for, but for an `at`."""

        def resume(standing: Standing, now: int) -> Edit:
            terms = _unspent(standing, now)
            if self._maker and _is_held_by_a_person(standing):
                raise Refused(f"A person has paused the schedule {name}, and only a person can resume it.")
            due_at = _first_time(terms.timing, now) if terms.is_paused and terms.timing.kind != "at" else None
            return Edit(replace(terms, is_paused=False, is_paused_by_maker=False), due_at)

        host, shown = self._host, await self._edit(name, resume)
        if shown["status"] != "error":
            return shown
        await host.resume(shown["id"], ClaimOptions("resume"))
        return await self.show(name)

    async def remove(self, name: str) -> Shown:
        """End it. Its runs stay, and one that has started goes on."""
        shown = await self.show(name)
        try:
            await control.request_cancel(self._host, shown["id"], clean_up=False, note="The schedule was removed.")
        except Refused:
            if (await self.show(name))["id"] == shown["id"]:
                raise
        # It may have been handed over meanwhile.
        successor = await self._host.journal.read(lambda reader: self._find(reader, name))
        if successor and successor.row.id != shown["id"]:
            return await self.remove(name)
        return shown | {"status": "removed", "nextAt": None}

    async def list(self) -> Listed:
        """By name, with previews in place of long texts."""

        def read(reader: "Reader") -> Listed:
            keys = {row.id.split("_")[1] for row in scheduled.unended_schedules(reader)}
            found = filter(None, (self._find_by_key(reader, key) for key in keys))
            return [standing.to_json(self._host.clock.now(), whole=False) for standing in found]

        return sorted(await self._host.journal.read(read), key=lambda shown: shown["name"])

    async def show(self, name: str) -> Shown:
        """All of it, with its last run's result."""
        standing = await self._host.journal.read(lambda reader: self._require(reader, name))
        shown = standing.to_json(self._host.clock.now(), whole=True)
        if standing.previous:
            run = (await self._host.inspect(standing.previous.id)).to_json()
            shown["lastRun"] |= {"result": run["result"], "error": run["error"]}
        return shown

    async def runs(self, name: str, *, limit: int = 20) -> Listed:
        """Its latest runs, newest first, even once it is removed. Each has a `preview` of its result."""
        _check_count("The number of runs", limit)

        def read(reader: "Reader") -> Listed:
            rows = scheduled.latest_slots(reader, key_of(name), limit)
            if self._maker or not (rows or scheduled.latest_schedule(reader, key_of(name))):
                self._require(reader, name)
            return [run_json(row, self._host.clock.now()) for row in rows]

        listed = await self._host.journal.read(read)
        for shown in listed:
            result = (await self._host.inspect(shown["id"])).to_json()["result"] if shown["state"] == "done" else None
            text = result if result is None or isinstance(result, str) else msgspec.json.encode(result).decode()
            shown["preview"] = text and preview(text)
        return listed

    async def _edit(self, name: str, make: Callable[[Standing, int], Edit]) -> Shown:
        def edit(store: "Store") -> None:
            standing, now = self._require(store, name), self._host.clock.now()
            if (made := make(standing, now)) != Edit(standing.job.terms):
                sent = SignalSent(workflow.EDIT, msgspec.Raw(msgspec.json.encode(made)), self._by, at=now)
                store.post(standing.row, [sent])

        await self._host.journal.writer.transact(edit)
        await self._host.read_inbox()
        return await self.show(name)

    def _find(self, reader: "Reader", name: str) -> Standing | None:
        return self._find_by_key(reader, key_of(name))

    def _find_by_key(self, reader: "Reader", key: str) -> Standing | None:
        row = None
        # In a transaction `run` holds the row, and may have waited for the one that recorded its successor.
        while (latest := scheduled.latest_schedule(reader, key)) and not (row and row.id == latest.id):
            row = reader.run(latest.id)
        standing = row and read_standing(reader, row)
        return standing if standing and self._maker in ("", standing.job.terms.maker) else None

    def _require(self, reader: "Reader", name: str) -> Standing:
        if standing := self._find(reader, name):
            return standing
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


def _launch_of(call: Call[Any]) -> Launch:
    made = creation.describe_run(creation.require_workflow(call), 0)
    if made.target.kind == "agent":
        with _as_invalid_input():
            if read_order(msgspec.json.decode(made.input)["task"]).is_loop:
                raise ValueError("A schedule already repeats its task, so it can't be a loop. Leave out /loop.")
    given, notes = bytes(made.input).decode(), None if made.notes == NULL else bytes(made.notes).decode()
    return Launch(made.workflow, made.target, made.cwd, given, made.digest, made.source, notes, made.notes_digest)


def _bounded(terms: Terms, timeout: Duration | None, limits: Limits | None, max_runs_per_day: int | None) -> Terms:
    if max_runs_per_day is not None and (type(max_runs_per_day) is not int or not 0 <= max_runs_per_day < 2**53):
        raise InvalidInput(f"The most runs a day is a whole number, such as 24, not {max_runs_per_day!r}.")
    return replace(
        terms,
        timeout_us=terms.timeout_us if timeout is None else optional_microseconds(timeout) or None,
        limits=terms.limits | (limits.as_dict() if limits else {}),
        max_runs_per_day=terms.max_runs_per_day if max_runs_per_day is None else max_runs_per_day or None,
    )


def _no_looser_than(was: Terms, terms: Terms) -> Terms:
    limits = terms.limits | {name: min(most, terms.limits.get(name, most)) for name, most in was.limits.items()}
    timeout_us = min(filter(None, (was.timeout_us, terms.timeout_us)), default=None)
    return replace(terms, limits=limits, timeout_us=timeout_us)


def _is_held_by_a_person(standing: Standing) -> bool:
    terms = standing.job.terms
    return (terms.is_paused and not terms.is_paused_by_maker) or standing.row.reason == "stopped"


def _first_time(timing: Timing, now: int) -> int:
    if (due := timing.after(now)) is not None:
        return due
    example = timing.local(now + 86400 * SECOND).strftime("%Y-%m-%dT09:00")
    problem = "is in the past" if timing.kind == "at" else "names no time that is still to come"
    advice = f"Give a later one, such as {example}" if timing.kind == "at" else "Write it like '0 9 1 * *'"
    present = wall_time(timing.local(now))
    raise InvalidInput(f"{timing.text!r} {problem}: it is {present} in {timing.zone}. {advice}.")


def _unspent(standing: Standing, now: int) -> Terms:
    if standing.status(now) == "completed":
        name = standing.job.name
        raise Refused(f"The schedule {name} is completed. To run it again, update it with a new time.")
    return standing.job.terms

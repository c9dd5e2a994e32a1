"""Generated workflows under one schedule, on the production engine and SQLite, with the promises watched."""

import asyncio
import functools
import itertools
import sqlite3
from collections import Counter
from contextlib import contextmanager, suppress
from unittest import mock

import msgspec
from properties import nodes, promises
from properties.host_faults import SimulatedWriter, refusing_threads
from properties.outside import EDITED, Broken, Outside
from properties.people import RUN, things_to_say
from properties.promises import require
from properties.virtual_time import LoopClock, run_in_virtual_time

import jalon
from jalon.common.times import SECOND, earliest
from jalon.journal.queries.limiters import runs_with_tickets
from jalon.journal.sqlite.guard import Guard
from jalon.statemachine.core.engine import control
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.owner import ClaimOptions
from jalon.statemachine.core.engine.served import Served
from jalon.statemachine.core.errors import RunOwned
from jalon.statemachine.testing.clock import START
from jalon.statemachine.testing.crashable import DiskFull
from jalon.statemachine.testing.injecting import Injector
from jalon.statemachine.testing.script import Player, Script
from jalon.statemachine.testing.simulation import Environment

_MAX_TURNS = 600
COUNTED_ENTRIES = ("input_checked", "resume_requested", "status_set", "step_saved", "limiter_awaited", "run_woken")
COUNTED_ENTRIES += ("keyed_call_ended", "embed_ended")


class Schedule(msgspec.Struct, frozen=True, repr_omit_defaults=True):
    """`faults` are as for `run_with_faults`, with more kinds.

    An `outage` is a crash that lasts a minute, and a `deploy` is one after which the code differs. A `takeover` is
    another owner claiming a run from a live one, and an `answer` reaches a run while it works. `pauses` are the steps'
    durations, and `picks` make every other choice. If it `stays`, a run doesn't park for near timers. `commits` are the
    writer's manners, each process is refused its first `refused_threads`, and `company` runs in the same engine.
    A run that `is_served` is started by name, and resumed as by a process that doesn't serve it. If it
    `is_exclusive`, it and its company go one at a time.
    """

    faults: tuple[str, ...] = ()
    pauses: tuple[float, ...] = (0,)
    picks: tuple[int, ...] = (0,)
    stays: bool = False
    retries_failure: bool = False
    commits: tuple[str, ...] = ()
    refused_threads: int = 0
    company: tuple[nodes.Node, ...] = ()
    is_served: bool = False
    is_exclusive: bool = False


class _Subject:
    """One run. Its nodes' labels start with `top`."""

    def __init__(self, tree, number):
        self.tree = tree
        self.id, self.top = (f"other-{number}", f"m{number}") if number else (RUN, "n")
        self.nodes = {label: node for node, label in tree.walk(self.top)}
        self.auditor = None
        self.was_retried = False


class _Watchful(Outside):
    """Checks the promises that are about a moment. It keeps a fault, since the engine would catch one raised."""

    def __init__(self, subjects, pauses, is_exclusive):
        super().__init__(pauses)
        self.nodes = {label: node for subject in subjects for label, node in subject.nodes.items()}
        self.faults = []
        self.running = set()
        self.limiters = promises.Limiters(self.nodes, is_exclusive)
        self._subjects = {subject.id: subject for subject in subjects}
        # An outcome binds later replays only once the entries behind it are committed.
        self._queued, self._committing = {}, {}

    def on_take(self):
        self._committing |= self._queued
        self._queued.clear()

    def on_commit(self, taken_over):
        """A commit that the runs share refuses the entries of one that another owner has `taken_over`."""
        refused = self._subjects[taken_over].nodes if taken_over else ()
        self.seen |= {label: outcome for label, outcome in self._committing.items() if label not in refused}
        self._committing.clear()

    def on_loss(self):
        self._queued.clear()
        self._committing.clear()

    def _check(self, check, *arguments):
        try:
            check(*arguments)
        except Broken as fault:
            self.faults.append(fault)

    def on_call(self, label, context):
        self._check(require, not context.endswith(EDITED), 7, f"{label} went on with other arguments than it recorded")

    def on_start(self, label):
        self._check(self._check_start, label, jalon.current())
        self.running.add(label)
        self._check(promises.check_concurrency, self.nodes, self.running)
        self._check(self.limiters.check_start, label, self.running, jalon.current().scope.execution.now())

    def _check_start(self, label, step):
        (auditor := self._subjects[step.run_id].auditor).catch_up()
        intent = auditor.open.get((step.scope.path, step.position), {})
        is_on_disk = (intent.get("key"), intent.get("attempt", 1)) == (step.key, step.attempt)
        require(is_on_disk, 3, f"{label} started before its intent was on disk")
        require(label not in self.running, 4, f"two attempts of {label} overlap")
        self._check_saved(label, step)

    def on_save(self, label):
        self._check(self._check_saved, label, step := jalon.current())
        self._check(require, step.saved == step.attempt, 3, f"{label} saved {step.attempt}, and reads {step.saved}")

    def _check_saved(self, label, step):
        (auditor := self._subjects[step.run_id].auditor).catch_up()
        on_disk = auditor.saved.get((step.scope.path, step.position))
        require(step.saved == on_disk, 3, f"{label} has saved {step.saved}, and the disk has {on_disk}")

    def on_end(self, label):
        self.running.discard(label)

    def on_outcome(self, label, node, outcome):
        allowed = nodes.model(node, label, self.is_healed) | {promises.CANCELLED}
        self._check(require, outcome in allowed, 6, f"{label} gave {outcome}, and the model allows {sorted(allowed)}")
        first = self.seen.get(label, outcome)
        # A cancellation is raised at the last recorded call, even if an earlier pass had got its result.
        self._check(
            require, outcome in (first, promises.CANCELLED), 5, f"{label} gave {first}, and on replay {outcome}"
        )
        if self.edited in (("step_started", label), ("request_opened", label)):
            self._check(require, outcome == promises.CANCELLED, 7, f"{label} was edited, and still gave {outcome}")
        self._queued[label] = outcome


class _Reusable(sqlite3.Connection):
    def close(self):
        self.rollback()
        self.on_close(self)


class _Environment(Environment):
    # In virtual time, a thread that is still at work would be taken for a hang.
    thread_patience_seconds = 60

    @contextmanager
    def empty_journal(self):
        """Each process takes over the SQLite connections of the last, since opening them is a fifth of a trial."""
        idle, connect = [], sqlite3.connect

        def reuse(path, **options):
            if path != location.path:
                return connect(path, **options)
            connection = idle.pop() if idle else connect(path, factory=_Reusable, **options)
            connection.on_close = idle.append
            return connection

        with (
            super().empty_journal() as location,
            mock.patch.object(sqlite3, "connect", reuse),
            # Nothing here touches the journal's files, so they need no check at each transaction.
            mock.patch.object(Guard, "check", lambda guard: None),
        ):
            try:
                yield location
            finally:
                for connection in idle:
                    sqlite3.Connection.close(connection)


class Simulation(Injector):
    kinds = (*Injector.kinds, "outage", "deploy", "answer", "drain")
    fatal_kinds = ("crash", "outage", "deploy")

    def __init__(self, tree, schedule):
        self.schedule = schedule
        self.subjects = [_Subject(each, number) for number, each in enumerate((tree, *schedule.company))]
        self.outside = _Watchful(self.subjects, schedule.pauses, schedule.is_exclusive)
        self._main = nodes.exclusive_main if schedule.is_exclusive else nodes.main
        self.counts = Counter()
        self._picks = itertools.cycle(schedule.picks)
        self._turns = iter(range(_MAX_TURNS))
        self._has_lost_writes = False
        super().__init__(_Environment(Player(Script()), self.outside), schedule.faults)

    def run(self):
        """Raises Broken, or gives how many points were passed and how many of each fault fell."""
        with self.environment:
            self.environment.clock = LoopClock(START)
            for subject in self.subjects:
                subject.auditor = promises.Auditor(self.environment.reader.db.conn, subject.id)
            run_in_virtual_time(self._run())
        self.counts.update(fault.kind for fault, _ in self.dealt)
        return self.counts

    def _pick(self, among):
        return among[next(self._picks) % len(among)]

    async def _run(self):
        nodes.OUTSIDE.set(self.outside)
        runs = await self._see_through()
        if self.schedule.retries_failure and any(run.reason in ("failed", "budget") for run in runs):
            # A retry voids calls, which may then rightly be made with other arguments.
            self.outside.is_healed, self.outside.edited = True, None
            self.outside.seen.clear()
            self.outside.on_loss()
            runs = await self._see_through()
        self.counts.update(
            f"{entry['type']} entries"
            for subject in self.subjects
            for entry in subject.auditor.entries
            if entry["type"] in COUNTED_ENTRIES
        )
        promises.check_none_is_held(self.environment.reader)
        for run in runs:
            self.counts[f"ended {run.reason or run.state}"] += 1
            if run.state == "done" or run.reason in ("rejected", "expired", "cancelled"):
                await self._check_resume_changes_nothing(run)

    async def _see_through(self):
        dealt = len(self.dealt)
        while (runs := await self._live()) is None:
            self.outside.on_loss()
            kinds, dealt = {fault.kind for fault, _ in self.dealt[dealt:]}, len(self.dealt)
            self.environment.clock.move_to(self.environment.clock.now() + 60 * SECOND * ("outage" in kinds))
            if "deploy" in kinds:
                self._deploy()
        for subject, run in zip(self.subjects, runs, strict=True):
            promises.check_ending(subject.tree, run, subject.auditor, self.outside, subject.top)
        return runs

    def _deploy(self):
        """Log lines come or go, which is harmless, and one recorded call gets other arguments, which is not."""
        self.outside.deploys += 1
        (auditor := self._pick(self.subjects).auditor).catch_up()
        if (calls := auditor.calls()) and not (self.outside.edited or self.outside.is_healed):
            self.outside.edited = self._pick(calls[::-1])

    async def _live(self):
        """One process. Gives the runs if it saw them to their ends."""
        runs, self._has_lost_writes = None, False
        async with self.process() as engine:
            journal = engine._host.journal
            engine._host.near_us = Host.near_us if self.schedule.stays else 0
            # It watches real time, and its thread would take the refusals that are meant for steps.
            engine._host.watchdog.start = lambda: True
            engine._host.served = Served([self._main] * self.schedule.is_served)
            writer = SimulatedWriter(journal._store, self.schedule.commits, self.counts)
            journal.writer = engine._host.chunks._writer = writer
            writer.on_limiter_news = engine._host.permits._changed.set
            writer.on_take, engine.store.on_failure = self.outside.on_take, self._after_failed_write
            with refusing_threads(self.schedule.refused_threads, self.counts):
                runs = await self._work(engine)
        appended = [fault for fault in self.environment.witness.faults if fault.startswith("An owner")]
        require(not appended, 10, "an owner appended after another had taken its run")
        for fault in self.outside.faults:
            raise fault
        return None if self.is_process_lost else runs

    async def _work(self, engine):
        host = engine._host
        while True:
            require(next(self._turns, None) is not None, 12, f"after {_MAX_TURNS} turns the runs have not ended")
            await self.finish_errands()
            if self.usurped or host.is_draining:
                return None
            is_stuck = not (host.owners or engine.switch.is_dead) and self.environment.reader.owned_runs()
            require(not is_stuck, 13, "a run that the engine dropped is still its own")
            self._has_lost_writes = False
            if not await self._take_a_turn(engine):
                runs = [await engine.inspect(subject.id) for subject in self.subjects]
                if not self.errands:
                    return runs
            require(self.errands or self.usurped or not host.owners, 11, "a parked run is still held")

    def _after_failed_write(self):
        self._has_lost_writes = True
        self.start_errand(self._poll(self.engine))

    async def _poll(self, engine):
        """The part of the engine's own poll that follows a failed write. All of it would take too many turns."""
        host = engine._host
        await asyncio.sleep(0.5)
        while not engine.switch.is_dead and (host.dropped or any(owner._crash for owner in host.owners.values())):
            await host.abandon_dropped()
            await asyncio.sleep(0.5)
        self.outside.on_loss()

    async def _take_a_turn(self, engine):
        """Do for every run, side by side, what a worker or a person would do next. False if all have ended."""
        promises.check_counts(self.environment.reader.db)
        try:
            ready = await engine.resumable()
        except DiskFull:
            return True
        rows = {subject: self.environment.reader.run(subject.id) for subject in self.subjects}
        acts = [act for subject, row in rows.items() if (act := self._act_on(engine, subject, row))]
        acts += [functools.partial(self._resume_all, engine, ready)] * bool(ready)
        parked = {s: row for s, row in rows.items() if row and row.state == "waiting" and row.id not in ready}
        acts += [
            functools.partial(self._say_something, engine, subject, may_wait=row.wake_at is not None)
            for subject, row in parked.items()
        ]
        endings = await asyncio.gather(*(act() for act in acts), return_exceptions=True)
        for error in (ending for ending in endings if isinstance(ending, BaseException)):
            # A takeover may come between reading a run's row and resuming it.
            if not (isinstance(error, DiskFull) or (self.usurped and isinstance(error, RunOwned))):
                raise error
        if parked and all(ending is False for ending in endings):
            with suppress(DiskFull):
                await self._let_time_pass(engine, parked.values())
        return bool(acts)

    async def _let_time_pass(self, engine, parked):
        clock, limiters = self.environment.clock, await engine._host.permits.catch_up()
        # A run that has an owner, be it another process, may yet give a permit back. An errand may have ended one.
        if await engine.resumable() or self.environment.reader.owned_runs() or self.errands:
            return
        queued = runs_with_tickets(self.environment.reader)
        is_stuck = any(row.wake_at is None and row.id not in queued for row in parked)
        opens_at = None if limiters.next_in_us is None else clock.now() + limiters.next_in_us
        wake_at = earliest(opens_at, *(row.wake_at for row in parked))
        require(wake_at and not is_stuck, 12, "a run waits, and for nothing that could come")
        clock.move_to(wake_at)

    def _act_on(self, engine, subject, row):
        subject.auditor.catch_up()
        if row is None and self.schedule.is_served:
            given = {"node": nodes.dump(subject.tree), "label": subject.top}
            return functools.partial(
                jalon.Engine.start, engine, "main", given, id=subject.id, tags={"top": subject.top}
            )
        if row is None:
            call = self._main(nodes.dump(subject.tree), subject.top)
            return functools.partial(jalon.Engine.run, engine, call, id=subject.id)
        if row.reason == "diverged" and self._was_edited(subject):
            self.counts["diverged"] += 1
            if self.outside.edited and self.outside.edited[1] in subject.nodes:
                self.outside.edited = None
        elif row.reason in ("failed", "budget") and self.outside.is_healed and not self._has_been_retried(subject):
            return functools.partial(self._retry, engine, subject)
        elif row.reason not in ("stopped", "crashing"):
            return None
        return functools.partial(self._resume, engine, subject)

    async def _resume(self, engine, subject):
        if self.schedule.is_served:
            await control.request_resume(engine._host, subject.id, ClaimOptions("resume"))
        else:
            await jalon.Engine.resume(engine, subject.id)

    def _was_edited(self, subject):
        """Whether its latest divergence shows an edit. Any other is a fault."""
        halts = (entry.get("failure", {}) for entry in reversed(subject.auditor.entries) if entry.get("path") == "/")
        return EDITED in next(failure for failure in halts if failure.get("reason") == "diverged")["message"]

    async def _resume_all(self, engine, ids):
        for outcome in (await engine.resume_all(ids)).values():
            if isinstance(outcome, Exception):
                raise outcome

    async def _retry(self, engine, subject):
        with suppress(jalon.Refused):
            await self._resume(engine, subject)
        subject.was_retried = True
        self.counts["retried"] = 1

    def _has_been_retried(self, subject):
        return subject.was_retried or any(entry["type"] == "failure_lifted" for entry in subject.auditor.entries)

    async def _say_something(self, engine, subject, *, may_wait):
        """Give one or two of the answers that are due, or else let time pass. False if it gave none."""
        things = await things_to_say(engine, subject.nodes, self.outside, subject.id)
        pick = next(self._picks)
        if not things or (may_wait and pick == 5):
            return False
        for say in (things * 2)[pick % len(things) :][: min(1 + pick // 3, len(things))]:
            with suppress(jalon.Refused):
                await say()
        return True

    def is_fatal(self, point):
        self.counts["points"] += 1
        if point.name.startswith("after"):
            taken_over = self.usurped and self.usurped.run_id
            self.outside.on_loss() if self._has_lost_writes else self.outside.on_commit(taken_over)
        is_fatal = super().is_fatal(point)
        self.counts["crashes beside another run"] += (
            is_fatal and bool(self.engine) and len(self.engine._host.owners) > 1
        )
        return is_fatal

    def choose_run(self):
        return self._pick(self.subjects).id

    def count_failures(self):
        return self._pick((1, 2, 3))

    async def act(self, engine, run_id, kind):
        if kind == "answer":
            await self._say_something(engine, next(it for it in self.subjects if it.id == run_id), may_wait=False)
        elif kind == "drain":
            engine.drain()
        else:
            await super().act(engine, run_id, kind)

    async def _check_resume_changes_nothing(self, run):
        async with self.environment.process(lambda point: False) as engine:
            again = await jalon.Engine.resume(engine, run.id)
        require(again.to_json() == run.to_json(), 12, f"a resume changed {run} to {again}")


def simulate(tree, schedule):
    return Simulation(tree, schedule).run()

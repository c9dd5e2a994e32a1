"""One generated workflow under one schedule, on the production engine and SQLite, with the promises watched."""

import asyncio
import contextvars
import itertools
from collections import Counter
from contextlib import suppress

import msgspec
from properties import nodes, promises
from properties.outside import Broken, Outside
from properties.people import RUN, things_to_say
from properties.promises import require
from properties.virtual_time import LoopClock, run_in_virtual_time

import jalon
from jalon.journal.errors import OwnershipLost
from jalon.journal.store import Store
from jalon.statemachine.core.clock import SECOND
from jalon.statemachine.core.host import Host
from jalon.statemachine.testing.clock import START
from jalon.statemachine.testing.lives import Stage
from jalon.statemachine.testing.script import Player, Script

_MAX_TURNS = 300


class Schedule(msgspec.Struct, frozen=True, repr_omit_defaults=True):
    """Each of `blows` says how many crash points to let pass, and what then happens.

    An `outage` is a crash that lasts a minute, a `takeover` is another owner claiming the run from a live one,
    and an `answer` reaches the run while it works. `pauses` are the steps' durations, and `picks` choose among
    the answers that a parked run could get. If it `stays`, the run doesn't park for near timers.
    """

    blows: tuple[tuple[int, str], ...] = ()
    pauses: tuple[float, ...] = (0,)
    picks: tuple[int, ...] = (0,)
    stays: bool = False
    retries_failure: bool = False


class _Watchful(Outside):
    """Checks the promises that are about a moment. It keeps a fault, since the engine would catch one raised."""

    def __init__(self, tree, pauses):
        super().__init__(pauses)
        self.nodes = {label: node for node, label in tree.walk()}
        self.auditor = None
        self.faults = []
        self.unsaved = {}
        self.running = set()

    def _check(self, check, *arguments):
        try:
            check(*arguments)
        except Broken as fault:
            self.faults.append(fault)

    def on_start(self, label):
        self._check(self._check_start, label, jalon.current())
        self.running.add(label)
        self._check(promises.check_concurrency, self.nodes, self.running)

    def _check_start(self, label, step):
        self.auditor.catch_up()
        intent = self.auditor.open.get((step.machine.path, step.position), {})
        is_on_disk = (intent.get("key"), intent.get("attempt", 1)) == (step.key, step.attempt)
        require(is_on_disk, 3, f"{label} started before its intent was on disk")
        require(label not in self.running, 4, f"two attempts of {label} overlap")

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
        # It binds later replays only once the entries behind it are committed.
        self.unsaved[label] = outcome


class _Stage(Stage):
    # In virtual time, a thread that is still at work would be taken for a hang.
    thread_patience_seconds = 60


class Simulation:
    def __init__(self, tree, schedule):
        self.tree = tree
        self.schedule = schedule
        self.outside = _Watchful(tree, schedule.pauses)
        self.counts = Counter()
        self._blows = list(schedule.blows)
        self._passed = 0
        self._picks = itertools.cycle(schedule.picks)
        self._turns = iter(range(_MAX_TURNS))
        self._errands = []
        self._usurper = self._engine = self._loop = None
        self._downtime = 0

    def run(self):
        """Raises Broken, or gives how many points were passed and how many of each blow fell."""
        with _Stage(Player(Script()), self.outside) as self._stage:
            self._stage.clock = LoopClock(START)
            self._auditor = self.outside.auditor = promises.Auditor(self._stage.reader.db.conn, RUN)
            run_in_virtual_time(self._run())
        return self.counts

    async def _run(self):
        nodes.OUTSIDE.set(self.outside)
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        run = await self._see_through()
        if run.reason in ("failed", "budget") and self.schedule.retries_failure:
            self.outside.is_healed = True
            self.outside.seen.clear()
            run = await self._see_through()
        self.counts[f"ended {run.reason or run.state}"] += 1
        if run.state == "done" or run.reason in ("rejected", "expired", "cancelled"):
            await self._check_resume_changes_nothing(run)

    async def _see_through(self):
        while (run := await self._live()) is None:
            self.outside.unsaved.clear()
            self._stage.clock.move_to(self._stage.clock.now() + self._downtime)
        promises.check_ending(self.tree, run, self._auditor, self.outside)
        return run

    async def _live(self):
        """One process. Gives the run if it saw it to its end."""
        run = None
        async with self._stage.life(self._is_fatal) as engine:
            self._engine = engine
            engine._host.near_us = Host.near_us if self.schedule.stays else 0
            try:
                with suppress(OwnershipLost):
                    run = await self._work(engine)
            finally:
                self._engine = None
                for errand in self._errands:
                    errand.cancel()
                await asyncio.gather(*self._errands, return_exceptions=True)
                self._errands.clear()
        is_usurped = self._end_takeover()
        for fault in self.outside.faults:
            raise fault
        return None if engine.pulse.is_dead or is_usurped else run

    async def _work(self, engine):
        reader = self._stage.reader
        while True:
            require(next(self._turns, None) is not None, 12, f"after {_MAX_TURNS} turns the run has not ended")
            while self._errands:
                await asyncio.wait(self._errands[:1])
                if not (errand := self._errands.pop(0)).cancelled():
                    errand.result()
            if self._usurper or engine._host.is_draining:
                return None
            self._auditor.catch_up()
            if reader.run(RUN) is None:
                await jalon.Engine.run(engine, nodes.main(nodes.dump(self.tree)), id=RUN)
            elif not await self._take_a_turn(engine, reader.run(RUN)):
                run = await engine.inspect(RUN)
                if not self._errands:
                    return run
            require(self._errands or self._usurper or not engine._host.tenures, 11, "a parked run is still held")

    async def _take_a_turn(self, engine, row):
        """Do what a worker or a person would do next. False if the run has ended."""
        if row.reason in ("stopped", "crashing"):
            await jalon.Engine.resume(engine, RUN)
        elif row.reason in ("failed", "budget") and self.outside.is_healed and not self._has_been_retried():
            with suppress(jalon.Refused):
                await jalon.Engine.resume(engine, RUN)
            self.counts["retried"] = 1
        elif RUN in await engine.resumable():
            for outcome in (await engine.resume_all()).values():
                if isinstance(outcome, Exception):
                    raise outcome
        elif row.state in ("done", "error"):
            return False
        elif not await self._say_something(engine, may_wait=row.wake_at is not None):
            require(row.wake_at is not None, 12, "the run waits, and for nothing that could come")
            self._stage.clock.move_to(row.wake_at)
        return True

    def _has_been_retried(self):
        return self.counts["retried"] or any(entry["type"] == "failure_lifted" for entry in self._auditor.entries)

    async def _say_something(self, engine, *, may_wait):
        """Give one or two of the answers that are due, or else let time pass. False if it gave none."""
        things = await things_to_say(engine, self.outside.nodes, self.outside)
        pick = next(self._picks)
        if not things or (may_wait and pick == 5):
            return False
        for say in (things * 2)[pick % len(things) :][: min(1 + pick // 3, len(things))]:
            with suppress(jalon.Refused):
                await say()
        return True

    def _is_fatal(self, point):
        self.counts["points"] += 1
        if point.name.startswith("after"):
            self.outside.seen |= self.outside.unsaved
            self.outside.unsaved.clear()
        self._passed += 1
        if not self._blows or self._passed <= self._blows[0][0] or self._usurper:
            return False
        blow = self._blows[0][1]
        if blow not in ("crash", "outage") and not self._deal(blow, point):
            return False
        self._passed = 0
        del self._blows[0]
        self.counts[blow] += 1
        self._downtime = 60 * SECOND * (blow == "outage")
        return blow in ("crash", "outage")

    def _deal(self, blow, point):
        """Start a blow that is no crash. False if it must wait for a later point."""
        row = self._stage.reader.run(RUN)
        if row is None or self._engine is None or (blow == "takeover" and point.name.startswith("before")):
            return False
        if blow == "takeover":
            self._take_over(row)
            # A stop would wait, in real time, for a new owner that never acts.
            for errand in self._errands:
                self._loop.call_soon_threadsafe(errand.cancel)
        else:
            errand = self._errand(self._engine, blow)
            self._errands.append(self._loop.create_task(errand, context=self._context.copy()))
        return True

    async def _errand(self, engine, blow):
        with suppress(jalon.Refused):
            if blow == "answer":
                await self._say_something(engine, may_wait=False)
            elif blow == "drain":
                engine.drain()
            else:
                await getattr(engine, blow)(RUN)

    def _take_over(self, row):
        self._usurper = store = Store(self._stage.connect())
        with store.writing():
            self._usurped_at = store.claim(row).seq

    def _end_takeover(self):
        store, self._usurper = self._usurper, None
        if store:
            seq = store.run(RUN).seq
            store.db.die()
            store.db.close()
            require(seq == self._usurped_at, 10, "an owner appended after another had taken its run")
        return store is not None

    async def _check_resume_changes_nothing(self, run):
        async with self._stage.life(lambda point: False) as engine:
            again = await jalon.Engine.resume(engine, RUN)
        require(again.to_json() == run.to_json(), 12, f"a resume changed {run} to {again}")


def simulate(tree, schedule):
    return Simulation(tree, schedule).run()

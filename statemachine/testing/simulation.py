"""One journal, and the simulated processes that work on it and die, one after the other."""

import asyncio
import functools
import inspect
import logging
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar

from jalon.journal.backend import Database
from jalon.journal.journal import open_database
from jalon.journal.location import Location, locate
from jalon.journal.store.reader import Reader
from jalon.statemachine.core.engine.claims import Submission
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.loading import AnyWorkflow
from jalon.statemachine.core.operations.step import Step
from jalon.statemachine.core.runtime.context import current
from jalon.statemachine.core.runtime.failure_log import FailureLog
from jalon.statemachine.core.runtime.threads import StepThreads
from jalon.statemachine.core.views.run import Request
from jalon.statemachine.testing.clock import ManualClock
from jalon.statemachine.testing.crashable import CrashableJournal, CrashableStore, Dead
from jalon.statemachine.testing.engine import Engine, RepeatableHost
from jalon.statemachine.testing.points import Killed, KillSwitch, Point, name_place
from jalon.statemachine.testing.script import Player, Resolution
from jalon.statemachine.testing.witness import Witness

P = ParamSpec("P")
T = TypeVar("T")

# A sweep causes hundreds of doubts on purpose, which would bury its own report.
_SILENT = logging.Logger("jalon.sweep", logging.CRITICAL)


@functools.cache
def _empty_journal() -> bytes:
    """Copying one is many times quicker than making its tables."""
    with tempfile.TemporaryDirectory(prefix="jalon-") as folder:
        path = Path(folder) / "journal.db"
        open_database(locate(path)).close()
        return path.read_bytes()


class Environment:
    """What outlives the crashes of one trial: the journal's file, the time, the people and the outside world."""

    # The loop waits this long for a sync step, so that quick ones end in the same order in every trial.
    thread_patience_seconds = 0.1

    def __init__(self, player: Player, resources: Any) -> None:
        self.player = player
        self.resources = {} if resources is None else resources
        # Is told the key and the name of each step that is about to start, and gives the loop's turns to hold it for.
        self.on_step: Callable[[str, str], int] = lambda key, name: 0
        self.clock = ManualClock()
        self.witness = Witness()
        self.closures: dict[str, AnyWorkflow] = {}
        player.forget_doubts()

    def __enter__(self) -> Self:
        self._exits = ExitStack()
        self.location = self._exits.enter_context(self.empty_journal())
        # While this is open, no dying connection folds the log into the file, which a killed one couldn't.
        self.reader = Reader(self._exits.enter_context(closing(self.connect())))
        self.reader.runs(include_ended=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @contextmanager
    def empty_journal(self) -> Iterator[Location]:
        with tempfile.TemporaryDirectory(prefix="jalon-") as folder:
            location = locate(Path(folder) / "journal.db")
            location.path.write_bytes(_empty_journal())
            yield location

    def connect(self) -> Database:
        db = open_database(self.location)
        # A killed process loses nothing that it has handed to the kernel, so fsync would only cost time.
        db.execute("PRAGMA synchronous = OFF")
        return db

    @asynccontextmanager
    async def process(self, is_fatal: Callable[[Point], bool]) -> AsyncIterator["CrashableEngine"]:
        """An engine that dies at the first fatal point, which ends the block."""
        engine = CrashableEngine(self, is_fatal)
        try:
            async with engine:
                yield engine
        except (Dead, Killed):
            if not engine.switch.is_dead:
                raise


class _StepThreads(StepThreads):
    def __init__(self, patience_seconds: float) -> None:
        super().__init__()
        self.slow: list[Future[Any]] = []
        self._patience_seconds = patience_seconds

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        self._needs_loop: Future[None] = Future()
        self._starting: list[Future[Any]] = []
        self._starting.append(work := super().submit(fn, *args, **kwargs))
        self._wait_for(work)
        self.slow += [] if work.done() else [work]
        return work

    def _wait_for(self, work: Future[Any]) -> None:
        wait([work, self._needs_loop], self._patience_seconds, FIRST_COMPLETED)

    def hold(self, loop: asyncio.AbstractEventLoop, turns: int) -> None:
        """On a step's thread: let the loop take some turns, and then have it wait for this thread again."""
        released: Future[None] = Future()
        # The loop is still in `submit`, waiting for this thread.
        own = self._starting

        def count_down(left: int) -> None:
            if left:
                loop.call_soon(count_down, left - 1)
                return
            self._needs_loop = Future()
            # Callbacks run in order, so by this one the loop has been told of the step's end.
            told: Future[None] = Future()
            own[0].add_done_callback(lambda _: told.set_result(None))
            released.set_result(None)
            self._wait_for(told)

        loop.call_soon_threadsafe(count_down, turns)
        self.note_waiting_for_loop()
        released.result()

    def note_waiting_for_loop(self) -> None:
        with suppress(InvalidStateError):
            self._needs_loop.set_result(None)


class _CrashableHost(RepeatableHost):
    journal: CrashableJournal
    threads: _StepThreads

    def __init__(self, environment: Environment, switch: KillSwitch) -> None:
        super().__init__(CrashableJournal(environment.connect(), switch), environment.clock, environment.resources)
        self.threads = _StepThreads(environment.thread_patience_seconds)
        self._closures = environment.closures
        self._watch = functools.partial(environment.witness.watch, switch)
        self._on_step = environment.on_step

    def code_to_run(self, step: Step[Any, Any], fn: Callable[..., Any]) -> Callable[..., Any]:
        watched = self._watch(step, fn)

        def count_turns() -> int:
            context = current()
            place = name_place(context.run_id, context.scope.path, context.position)
            return self._on_step(context.key, f"{step.name} {place}") if fn is step.fn else 0

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            for _ in range(count_turns()):
                await asyncio.sleep(0)
            return await watched(*args, **kwargs)

        def blocking(*args: Any, **kwargs: Any) -> Any:
            if turns := count_turns():
                self.threads.hold(self._loop, turns)
                # It was given up while it was held, as a race's loser is, so it never starts.
                if current().is_over:
                    return None
            return watched(*args, **kwargs)

        return awaiting if inspect.iscoroutinefunction(watched) else blocking

    def _end(self, submission: Submission, task: "asyncio.Task[None]") -> None:
        super()._end(submission, task)
        # Or asyncio would log the death of each run that nobody was awaiting.
        if not submission.outcome.cancelled():
            submission.outcome.exception()

    def failure_log(self, run_id: str, workflow: str) -> FailureLog:
        return FailureLog(run_id, workflow, _SILENT)

    async def _poll(self) -> None:
        """No other process posts to this journal, and an engine reads its own posts at once."""


class CrashableEngine(Engine):
    def __init__(self, environment: Environment, is_fatal: Callable[[Point], bool]) -> None:
        super().__init__(environment.location, resources=environment.resources)
        self._environment = environment
        self._player = environment.player
        self._clock = self._manual_clock = environment.clock
        self.switch = KillSwitch(
            is_fatal, functools.partial(asyncio.get_running_loop().call_soon_threadsafe, self._die)
        )

    async def _make_host(self) -> Host:
        self._crashable_host = _CrashableHost(self._environment, self.switch)
        return self._crashable_host

    @property
    def store(self) -> CrashableStore:
        return self._crashable_host.journal.store

    def _die(self) -> None:
        self._crashable_host.journal.die()
        self._environment.witness.cut_short()

    def _truth(self, doubt: Request) -> Resolution | None:
        return self._environment.witness.truth(doubt)

    async def __aexit__(self, *exception: Any) -> None:
        await super().__aexit__(*exception)
        # A thread can't be killed, and must not go on beside the next process.
        await asyncio.gather(*map(asyncio.wrap_future, self._crashable_host.threads.slow))

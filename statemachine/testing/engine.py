"""The production engine, with a clock that the test advances and a script that answers."""

import asyncio
import tempfile
import uuid
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import ExitStack
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from types import TracebackType
from typing import Any, Final, TypeVar

from jalon.common.futures import shield
from jalon.common.times import earliest, to_datetime
from jalon.journal.errors import JalonError
from jalon.journal.format.entries import RunCreated
from jalon.journal.journal import Journal
from jalon.journal.lease import Lease
from jalon.journal.location import Address
from jalon.journal.queries import limiters
from jalon.statemachine import engine as production
from jalon.statemachine.core.clock import Duration, to_microseconds
from jalon.statemachine.core.engine import control
from jalon.statemachine.core.engine.following import Chunk
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.loading import AnyWorkflow
from jalon.statemachine.core.engine.served import Servable
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.views.run import Request, Run
from jalon.statemachine.notifications.on_event import OnEvent
from jalon.statemachine.testing.clock import ManualClock
from jalon.statemachine.testing.script import Player, Resolution, Script, awaited_signals, describe_waits

T = TypeVar("T")

MAX_ROUNDS: Final = 1000


class RepeatableHost(Host):
    """Keys and UUIDs follow from the run's id, and a run parks for any timer, since the clock won't move."""

    near_us = 0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.started_by_runs: list[str] = []
        self.permits.grace_seconds = 0

    def new_uuid(self, place: str) -> uuid.UUID:
        return uuid.UUID(bytes=sha256(place.encode()).digest()[:16], version=4)

    async def create(self, run_id: str, created: RunCreated, workflow: AnyWorkflow | None, own: bool) -> Lease | None:
        created.nonce = sha256(run_id.encode()).hexdigest()[:32]
        if created.parent:
            self.started_by_runs.append(run_id)
        return await super().create(run_id, created, workflow, own)

    async def await_started_runs(self) -> None:
        """Wait until the runs that `jalon.start` began have ended or parked."""
        for run_id in self.started_by_runs:
            if owner := self.owners.get(run_id):
                await shield(owner.outcome)


class Engine(production.Engine):
    """A `jalon.Engine` for tests, with a clock that you advance and answers that you script.

    It uses a temporary journal unless you pass `db`. Its clock starts at 2030-01-01 00:00 UTC and doesn't move by
    itself, so a run parks at every timer and between retries.

    `run`, `resume`, `result` and `advance` continue a run for as long as `script` has answers. Served workflows execute
    only during such calls, never in the background.
    """

    def __init__(
        self,
        db: Address | None = None,
        *,
        script: Script | None = None,
        resources: Any = None,
        serve: Sequence[Servable] = (),
        concurrency: int | None = None,
        on_event: OnEvent | None = None,
    ) -> None:
        self._player = Player(require_script(script))
        self._folders = ExitStack()
        if db is None:
            db = Path(self._folders.enter_context(tempfile.TemporaryDirectory(prefix="jalon-"))) / "journal.db"
        self._manual_clock = ManualClock()
        self._answering = asyncio.Lock()
        self._last_spoken_to: dict[str, int] = {}
        super().__init__(
            db, resources=resources, clock=self._manual_clock, serve=serve, concurrency=concurrency, on_event=on_event
        )

    def _serve(self) -> None: ...

    async def _make_host(self) -> Host:
        journal = await Journal.open(self.location)
        # Time must not go back for the runs that an earlier engine left in this journal.
        for row in await journal.read(lambda reader: reader.runs(include_ended=True)):
            self._manual_clock.move_to(row.updated_at)
        return RepeatableHost(journal, self._clock, self._resources)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._folders:
            await super().__aexit__(kind, error, trace)

    @property
    def now(self) -> datetime:
        """The time on the test clock."""
        return to_datetime(self._clock.now())

    async def run(self, call: Call[T], *, wait: bool = False, **options: Any) -> Run[T]:
        """Run a workflow as `jalon.Engine.run` does, with the script's answers.

        With `wait=True`, this also advances the clock until the run ends, and raises `Refused` if it would wait
        forever.
        """
        return await self._go_on((await super().run(call, **options)).id, wait)

    async def resume(self, id: str, *, wait: bool = False, **options: Any) -> Run[Any]:
        """Continue a run as `jalon.Engine.resume` does, with the script's answers. `wait` is the same as for `run`."""
        return await self._go_on((await super().resume(id, **options)).id, wait)

    async def result(self, id: str, timeout: Duration | None = None) -> Any:
        """Continue a run and return its result, advancing the clock until the run ends or by at most `timeout`."""
        if timeout is None:
            await self._go_on(id, wait=True)
        else:
            await self._play_until(self._clock.now() + to_microseconds(timeout), id)
        return await super().result(id, 0)

    async def stream(self, id: str, after: int = 0) -> AsyncIterator[Chunk]:
        """Continue a run as far as it can go without moving the clock, and then yield the chunks that it emitted."""
        if (run := await self._go_on(id, wait=False)).is_ready:
            raise Refused(f"Run {id} would be {run.label} for ever. Give its workflow to Engine(serve=[...]).")
        async for chunk in super().stream(id, after):
            yield chunk

    async def resumable(self, ids: Sequence[str] | None = None) -> list[str]:
        """Return the ids of the runs that are interrupted or ready, including schedules, for `advance` to fire."""
        return await control.recoverable(self._host, ids)

    async def _go_on(self, id: str, wait: bool) -> Run[Any]:
        self._last_spoken_to.pop(id, None)
        await self._play_until(None if wait else self._clock.now(), id)
        run = await self.inspect(id)
        if wait and run.is_ready and not self._host.is_draining:
            raise Refused(f"Run {id} would be {run.label} for ever. Give its workflow to Engine(serve=[...]).")
        if wait and run.state == "waiting" and not self._host.is_draining:
            raise Refused(f"Run {id} would be {describe_waits(run)} for ever. Answer that in script=Script(...).")
        return run

    async def _answer(self, id: str, *answer: Any, **options: Any) -> list[str]:
        self._keep_order(id)
        return await super()._answer(id, *answer, **options)

    async def signal(self, id: str, name: str, value: object = None, *, key: str | None = None) -> bool:
        self._keep_order(id)
        return await super().signal(id, name, value, key=key)

    def _keep_order(self, id: str) -> None:
        """A race goes to the earliest answer, so the test's answers to one parked run are a microsecond apart."""
        if not self._answering.locked():
            self._manual_clock.move_to(self._last_spoken_to.get(id, 0) + 1)
            self._last_spoken_to[id] = self._clock.now()

    async def advance(self, duration: Duration | None = None) -> None:
        """Move the clock forward by `duration`, and resume runs at each deadline on the way.

        With no duration, this continues until no deadline is left.
        """
        end = None if duration is None else self._clock.now() + to_microseconds(duration)
        await self._play_until(end, None)
        if end is not None:
            self._manual_clock.move_to(end)

    async def _play_until(self, end: int | None, only: str | None) -> None:
        rounds = 0
        while (wake_at := await self._play(only)) is not None and (end is None or wake_at <= end):
            rounds += 1
            if end is None and rounds > MAX_ROUNDS:
                raise Refused(f"After {MAX_ROUNDS:,} deadlines a run still sets new ones. Let its loop come to an end.")
            self._manual_clock.move_to(wake_at)
        # So that `on_event` has heard of all that the test has seen.
        await self._host.await_background()

    async def _play(self, only: str | None) -> int | None:
        """Resume and answer until nothing more can happen at this time. Gives the next deadline.

        With `only`, it leaves alone all but that run, those that runs have started, and any that share their limiters.
        """
        host = self._host
        assert isinstance(host, RepeatableHost)
        rounds = 0
        while rounds < MAX_ROUNDS:
            await host.await_started_runs()
            if host.is_draining:
                return None
            ids = None if only is None else [only, *host.started_by_runs]
            limited = await host.read(limiters.runs_with_tickets)
            # A run that waits at a limiter goes on only once others have.
            is_limited = bool(limited) and (ids is None or not limited.isdisjoint(ids))
            opens_in_us = (await host.permits.catch_up()).next_in_us if is_limited else None
            ids = [*ids, *limited] if ids and is_limited else ids
            if outcomes := await self.resume_all(ids):
                for error in (outcome for outcome in outcomes.values() if isinstance(outcome, JalonError)):
                    raise error
                # A long queue takes a round for each of its runs.
                rounds += not is_limited
                continue
            rounds += 1
            rows = await host.read(lambda reader: reader.runs(include_ended=False))
            rows = [
                row for row in reversed(rows) if row.state in ("pending", "waiting") and (ids is None or row.id in ids)
            ]
            if not await self._follow_script([row.id for row in rows if row.state == "waiting"]):
                opens_at = None if opens_in_us is None else self._clock.now() + opens_in_us
                return earliest(opens_at, *(row.due_at for row in rows if not row.is_owned and host.can_run(row)))
        raise Refused(
            f"After {MAX_ROUNDS:,} rounds of answers a run still asks for more. Script an answer that ends its loop."
        )

    async def _follow_script(self, ids: Collection[str]) -> bool:
        has_spoken = False
        async with self._answering:
            for id in ids:
                run = await self.inspect(id)
                has_spoken |= await self._player.answer(self, run, self._truth) or await self._send_signals(run)
        return has_spoken

    async def _send_signals(self, run: Run[Any]) -> bool:
        if run.is_owned or not awaited_signals(run):
            return False
        signals = self._player.next_signals(run, await self._host.read(lambda reader: reader.entries(run.id)))
        for name, value in signals:
            await self.signal(run.id, name, value)
        return bool(signals)

    def _truth(self, doubt: Request) -> Resolution | None:
        """How to resolve a doubt that the script leaves open. Only a sweep knows."""
        return None


def require_script(script: object) -> Script:
    if script is None or isinstance(script, Script):
        return script or Script()
    raise InvalidInput(f"script is a jalon.testing.Script, as in Script(approve=True), not {script!r}.")

"""The public engine: the core's, with what is built on it."""

import asyncio
import logging
import os
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Final, Self, TypeVar, get_args

from jalon.journal.errors import JalonError
from jalon.journal.format.entries import State
from jalon.journal.format.pruned import PrunedRun
from jalon.journal.location import Address, locate
from jalon.journal.queries import limiters, scheduled
from jalon.journal.queries.listing import Filter
from jalon.statemachine.core.clock import Clock, Duration
from jalon.statemachine.core.engine import engine as core
from jalon.statemachine.core.engine.creation import read_limits, read_priority
from jalon.statemachine.core.engine.event_loop import run_loop
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.loading import BUILT_IN
from jalon.statemachine.core.engine.lookup import list_runs, read_id
from jalon.statemachine.core.engine.served import Servable, Served
from jalon.statemachine.core.engine.tags import Tags, read_tags
from jalon.statemachine.core.errors import InvalidInput, UnknownRun
from jalon.statemachine.core.operations.declared import Machine
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.state.budgets import Limits
from jalon.statemachine.core.state.money import Money
from jalon.statemachine.core.text import storable_text
from jalon.statemachine.core.views.events import HOLDS_INPUTS
from jalon.statemachine.core.views.run import Run, RunSummary, history_of
from jalon.statemachine.notifications.hooks import add_hook, open_host
from jalon.statemachine.notifications.on_event import OnEvent
from jalon.statemachine.workers.ready_runs import check_concurrency

# Each method imports its own module, so that `import jalon` doesn't pay for them.
if TYPE_CHECKING:
    from jalon.statemachine.agents.undoing import Changes
    from jalon.statemachine.audit.bundle import Bundle
    from jalon.statemachine.audit.copying import Backup, Migration
    from jalon.statemachine.audit.fork import Repeat
    from jalon.statemachine.audit.places import Moment, Place
    from jalon.statemachine.audit.prune import Pruning
    from jalon.statemachine.audit.replay import Replayed
    from jalon.statemachine.audit.traces import Sent
    from jalon.statemachine.audit.verify_entries import Verification
    from jalon.statemachine.schedules.service import Schedules
    from jalon.statemachine.tokens import Tokens

T = TypeVar("T")

# These are found by kind, so they can move. Runs also record a module, but only the first release's workers read that.
BUILT_IN.update(
    agent="jalon.statemachine.agents.launch:lead",
    program="jalon.statemachine.strategies.launch:main",
    batch="jalon.statemachine.batches.passes:batch_pass",
    schedule="jalon.statemachine.schedules.workflow:schedule",
    shell="jalon.statemachine.schedules.shell:shell",
)
HOLDS_INPUTS.add("schedule")

SERVING_CONCURRENCY: Final = 100


class Engine(core.Engine):
    """Runs workflows on one journal: `db`, else $JALON_DB, else `journal.db` in $JALON_HOME.

    `db` is a file's path or a PostgreSQL URL. Use it with `async with`. Steps find `resources` in `jalon.current()`;
    they are never recorded.

    While it is open, it runs the ready runs of the workflows, machines and modules in `serve`, `concurrency` at a time.
    Leaving the block then drains. `on_event` hears of each request that it opens and each run that it ends.
    """

    def __init__(
        self,
        db: Address | None = None,
        *,
        resources: Any = None,
        clock: Clock | None = None,
        serve: Sequence[Servable] = (),
        concurrency: int | None = None,
        on_event: OnEvent | None = None,
    ) -> None:
        super().__init__(db, resources=resources, clock=clock)
        self._served, self._on_event = Served(serve), on_event
        self._concurrency = SERVING_CONCURRENCY if concurrency is None else concurrency
        self._serving: asyncio.Task[None] | None = None
        check_concurrency(self._concurrency)
        if concurrency is not None and not self._served:
            raise InvalidInput("concurrency bounds the runs that an engine serves. Give it with serve=[...].")
        if on_event is not None and not callable(on_event):
            raise InvalidInput(f"on_event is a function that takes one event, not {on_event!r:.80}.")

    async def _make_host(self) -> Host:
        return await open_host(self.location, self._clock, self._resources)

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        host = self._host
        host.served = self._served
        if self._on_event:
            add_hook(host, self._on_event)
        if self._served:
            from jalon.statemachine.workers.serving import announce

            try:
                await announce(host)
                self._serve()
            except BaseException as error:
                await super().__aexit__(type(error), error, None)
                raise
        return self

    def _serve(self) -> None:
        from jalon.statemachine.workers.serving import Server

        self._serving = asyncio.create_task(Server(self._host, self._concurrency).serve())

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        serving, self._serving = self._serving, None
        try:
            if serving:
                self.drain()
                if not isinstance(error, Exception | None):
                    serving.cancel()
                await asyncio.wait([serving])
        except BaseException as interrupt:
            kind, error = type(interrupt), interrupt
            raise
        finally:
            await super().__aexit__(kind, error, trace)
        if serving and not serving.cancelled():
            serving.result()

    async def find(self, reference: str) -> str:
        """The id meant by an id, a unique piece of one, a name (the latest run with it), or `last`."""
        text = read_id(reference)
        # Or `order-1`, once pruned, would be taken for a piece of `order-17`.
        if pruned := await self._host.read(lambda reader: reader.pruned_run(text)):
            raise UnknownRun(f"{pruned.describe()} Look for it in an export or a backup.")
        if reference == "last":
            for latest in await self.runs(all=True, limit=1):
                return latest.id
            raise UnknownRun(f"There is no run 'last' in {self.location}. Start one with: jalon run flow.py:name")
        ids = await self._host.read(lambda reader: reader.matching_ids(text))
        if len(ids) > 1:
            raise UnknownRun(f"{reference!r} fits several runs, such as {', '.join(ids)}. Give more of the id.")
        if not ids:
            raise UnknownRun(f"There is no run {reference!r} in {self.location}. List them with: jalon workflows --all")
        return ids[0]

    async def inspect(self, id: str) -> Run[Any]:
        """Where a run stands. Runs none of its code."""
        run = await super().inspect(id)
        if history_of(run).created.pass_of:
            from jalon.statemachine.batches.counting import recount

            await recount(self._host, run)
        return run

    async def runs(
        self,
        *,
        all: bool | None = None,
        tags: Tags | None = None,
        state: State | None = None,
        workflow: str | None = None,
        limit: int | None = None,
        before: str | None = None,
    ) -> list[RunSummary]:
        """List runs, newest first. `before` is the id of the last run of the page before.

        It leaves out those that are over, unless it is given `all`, `tags`, a `state` or a `workflow`. Schedules are
        listed by `schedules.list`.
        """
        if state not in (None, *get_args(State)):
            raise InvalidInput(f"state is one of {', '.join(get_args(State))}, not {state!r}.")
        if not isinstance(workflow, str | None) or workflow == "":
            raise InvalidInput(f"workflow is a workflow's name, not {workflow!r}.")
        if limit is not None and (type(limit) is not int or not 0 <= limit < 2**62):
            raise InvalidInput(f"limit is a whole number from 0, not {limit!r}.")
        with_ended = bool(tags or state or workflow) if all is None else all
        wanted = Filter(
            state=state, workflow=storable_text(workflow or ""), tags=read_tags(tags), with_ended=with_ended
        )
        now = self._clock.now()
        return [run for run, _ in await self._host.read(lambda reader: list_runs(reader, wanted, now, limit, before))]

    async def resumable(self, ids: Sequence[str] | None = None) -> list[str]:
        """The ids of the runs (among `ids`) that are interrupted or ready. Schedules are left to workers."""
        return [id for id in await super().resumable(ids) if not scheduled.is_schedule(id)]

    @property
    def schedules(self) -> "Schedules":
        """What workers run at set times, with a method for each verb of `jalon schedule`."""
        from jalon.statemachine.schedules.service import Schedules

        return Schedules(self._host)

    async def tell(self, id: str, text: str, *, by: str | None = None) -> str | None:
        """Say something to a run's agent, at its next turn. Gives the id of the goal's question that it answered.

        If the agent's run is done, it records a new run that continues the conversation, for `resume` or a worker,
        and gives that run's id.
        """
        from jalon.statemachine.agents import linked, steering

        if await self._host.read(lambda reader: steering.has_finished(reader, id)):
            return await linked.record_follow_up(self._host, id, text, self._id(None))
        return await steering.tell(self._host, id, text, by)

    async def change_model(self, id: str, model: str | None = None, options: dict[str, Any] | None = None) -> None:
        """Have all of a run's later calls go to `model`, with more `options`. No process may be running it."""
        from jalon.statemachine.agents import switching

        await switching.change_model(self._host, id, switching.checked_change(model, options))

    async def changes(self, id: str) -> "Changes":
        """What the run's agents have changed with Write and Edit. What their commands did is not covered."""
        from jalon.statemachine.agents import undoing

        return await undoing.list_changes(self._host, id, restore=False)

    async def undo(self, id: str) -> "Changes":
        """Put back the files that `changes` lists, except those that something else has changed since."""
        from jalon.statemachine.agents import undoing

        return await undoing.list_changes(self._host, id, restore=True)

    async def side(self, id: str, text: str, *, wait: bool = False, queue: bool = False) -> Run[Any]:
        """Run a request beside an agent's run: it sees that run's work, and only reads. `queue` is as for `batch`."""
        from jalon.statemachine.agents import linked

        run_id = await linked.record_side(self._host, id, text, self._id(None))
        return await (self.inspect(run_id) if queue else self.resume(run_id, wait=wait, lift=False))

    async def batch(
        self,
        target: Any,
        file: str | os.PathLike[str] | Iterable[Any] | AsyncIterable[Any],
        *,
        task: str | None = None,
        key: str | None = None,
        name: str | None = None,
        concurrency: int = 16,
        rate: str | float | None = None,
        out: str | os.PathLike[str] | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        columns: dict[str, str] | None = None,
        table: str | None = None,
        sql: str | None = None,
        no_totals: bool = False,
        max_failures: int | None = None,
        retry_failed: bool = False,
        rerun_changed: bool = False,
        skip_invalid: bool = False,
        tags: Tags | None = None,
        priority: int = 0,
        limits: Limits | None = None,
        max_cost: Money | None = None,
        wait: bool = False,
        queue: bool = False,
    ) -> Run[Any]:
        """Make a pass over a file, with a run of `target` for each row that no earlier pass has finished.

        `target` is a workflow, a `jalon.program`, or a `jalon.agent` with a `task` that names `{column}`s. Gives the
        pass, whose `counts` has the rows by state. With `queue` it is only checked and recorded, for `resume` or, ten
        seconds later, a worker. `limits` are each row's, and `max_cost` is for the whole batch, over all its passes.

        In place of a file, give any iterable of dicts or records, with a `name`. `columns` maps arguments to headers.
        """
        from jalon.statemachine.batches import identity, passes, records, spec

        job = passes.job_of(self._host, target, task)
        path = _path(file) if isinstance(file, str | os.PathLike) else None
        is_named, name = name is not None, identity.name_of(job, path, name)
        # A program's numbers are written with a point.
        decimal = decimal or (None if path else ".")
        options = spec.read_options(
            delimiter=delimiter,
            decimal=decimal,
            date_format=date_format,
            columns=columns or None,
            table=table,
            sql=sql,
            no_totals=bool(no_totals),
        )
        asked = spec.PassSpec(
            spec.batch_id(name),
            job,
            str(path or ""),
            key=key,
            encoding=encoding,
            out=None if out is None else str(_path(out)),
            concurrency=concurrency,
            gap_us=spec.gap_between_rows(rate),
            max_failures=max_failures,
            retry_failed=retry_failed,
            rerun_changed=rerun_changed,
            skip_invalid=skip_invalid,
            tags=read_tags(tags),
            priority=read_priority(priority),
            limits=read_limits(limits),
            options=options,
        )
        if not is_named:
            await self._host.read(lambda reader: identity.refuse_if_moved(reader, asked))
        most = Limits(max_cost=max_cost)
        rows = None if isinstance(file, str | os.PathLike) else await records.copy_rows(file, decimal)
        run_id = await passes.record_pass(self._host, asked, name, most, rows)
        return await (self.inspect(run_id) if queue else self.resume(run_id, wait=wait, lift=False))

    async def work(
        self,
        *,
        concurrency: int = 16,
        root: str | os.PathLike[str] | None = None,
        tell: Callable[[str, str], None] = lambda id, news: None,
    ) -> None:
        """Take up whatever is pending, ready or interrupted, until `drain`. `tell` gets each run's id and news.

        Each project's runs go to a process of their own, so they don't get this engine's `resources`.
        `root` is the project's folder on this machine, if its runs were recorded with another.
        """
        from jalon.statemachine.workers.worker import Worker

        if not isinstance(self._resources, dict) or self._resources:
            logging.getLogger("jalon").warning(
                "engine.work() runs workflows in other processes, so this engine's resources won't be used. "
                "To run them here, with the resources, give them to Engine(serve=[...])."
            )

        def tell_of_runs(id: str, news: str) -> None:
            if not (scheduled.is_schedule(id) and news.startswith(("waiting", "done"))):
                tell(id, news)

        await Worker(self._host, concurrency, tell_of_runs, None if root is None else _path(root)).work()

    async def verify(
        self, id: str | None = None, *, head: str | None = None, reindex: bool = False, allow_plain: bool = False
    ) -> "Verification":
        """Check one run, given as to `find`, or the whole journal. It writes nothing unless `reindex` is set."""
        from jalon.statemachine.audit import verify

        verifier = verify.Verifier(head=head, reindex=reindex, allow_plain=allow_plain, now=self._clock.now())
        maintain, run_id = self._host.maintain, id and storable_text(id)
        if id is not None and not await maintain(lambda maintenance: verify.is_exact(maintenance, run_id or "")):
            run_id = await self.find(id)
        return await maintain(lambda maintenance: verifier.verify(maintenance, run_id))

    @staticmethod
    async def verify_bundle(
        folder: str | os.PathLike[str], *, head: str | None = None, allow_plain: bool = False
    ) -> "Verification":
        """Check a folder made by `export`. It needs no journal, so call it on the class if you have none."""
        from jalon.statemachine.audit import verify_bundle

        return await asyncio.to_thread(verify_bundle.verify_bundle, _path(folder), head=head, allow_plain=allow_plain)

    async def export(self, id: str, out: str | os.PathLike[str]) -> "Bundle":
        """Write a run as it stands into a folder that is new, empty, or holds an earlier export of it."""
        from jalon.statemachine.audit import bundle

        folder, now = _path(out), self._clock.now()
        return await self._host.maintain(lambda maintenance: bundle.export(maintenance, id, folder, now))

    async def export_trace(self, id: str, url: str) -> "Sent":
        """Send a run as it stands to an OpenTelemetry collector, by OTLP over HTTP. It needs the `otel` extra."""
        from jalon.statemachine.audit import traces

        return await traces.export(self._host, id, url)

    async def prune(
        self,
        older_than: Duration | None = None,
        *,
        ids: Sequence[str] | None = None,
        tags: Tags | None = None,
        failed: bool = False,
        dry_run: bool = False,
    ) -> "Pruning":
        """Remove the finished runs that have been over for this long, are among `ids`, and have all the `tags`.

        Give at least one of the three. With `failed`, runs that a resume could retry go too.
        """
        from jalon.statemachine.audit import prune

        given = [each for each in (ids, tags) if each is not None]
        # An empty list must not come to mean "any run".
        if isinstance(ids, str) or not all(given) or not (given or older_than is not None):
            raise InvalidInput('Say which runs to prune: older_than="30d", a list of ids, or tags={"customer": "c1"}.')
        age_us = None if older_than is None else prune.parse_age(older_than)
        which: dict[str, Any] = {"age_us": age_us, "ids": list(map(read_id, ids or ())), "tags": read_tags(tags)}
        now = self._clock.now()
        return await self._host.maintain(
            lambda maintenance: prune.prune(maintenance, **which, now=now, failed=failed, dry_run=dry_run)
        )

    async def pruned(self) -> list[PrunedRun]:
        """The record of every run that was pruned, in the order of their removal."""
        from jalon.statemachine.audit import prune

        return await self._host.maintain(prune.list_pruned)

    async def backup(self, file: str | os.PathLike[str], *, replace: bool = False) -> "Backup":
        """Copy the journal as it is at one instant. `replace` allows an earlier copy to be replaced."""
        from jalon.statemachine.audit import copying

        path = _path(file)
        return await self._host.maintain(lambda maintenance: copying.back_up(maintenance, path, replace=replace))

    async def migrate(self, to: str) -> "Migration":
        """Copy the journal to a PostgreSQL database that has no runs. Nothing may be using the journal."""
        from jalon.statemachine.audit import copying

        copy, now = locate(to), self._clock.now()
        return await self._host.maintain(lambda maintenance: copying.migrate(maintenance, copy, now))

    async def checkpoints(self, id: str, *, all: bool = False) -> "list[Place]":
        """The entries of a run that are worth a look or a fork, or `all` of them."""
        from jalon.statemachine.audit import places

        return list(places.list_places((await places.read_whole(self._host, id)).entries, every_entry=all))

    async def inspect_at(self, id: str, seq: int) -> "Moment":
        """A run's states, data and open requests as they stood at an entry. Runs none of its code."""
        from jalon.statemachine.audit import places

        return await places.moment(self._host, id, seq)

    async def replay(self, id: str, *, as_resume: bool = False, serve: Sequence[Servable] = ()) -> "Replayed":
        """Run today's code against a run's journal, with no effect and no write.

        It enters finished children and past states too, unless it goes `as_resume` would. `serve` is the code of
        served runs. It is only checked, and not served.
        """
        from jalon.statemachine.audit import replay

        return await replay.replay(self._host, id, as_resume=as_resume, given=Served(serve))

    async def replay_all(
        self, *, as_resume: bool = False, serve: Sequence[Servable] = ()
    ) -> "dict[str, Replayed | JalonError]":
        """Replay every unfinished run. One whose code or entries can't be loaded gives the error that says why."""
        reports: dict[str, Replayed | JalonError] = {}
        for id in await list_unfinished(self):
            try:
                reports[id] = await self.replay(id, as_resume=as_resume, serve=serve)
            except JalonError as error:
                reports[id] = error
        return reports

    async def fork_effects(self, id: str, *, at: int) -> "list[Repeat]":
        """The effects that a fork at this entry may repeat."""
        from jalon.statemachine.audit import fork

        return await fork.repeats(self._host, id, at)

    async def fork(
        self,
        id: str,
        *,
        at: int,
        fork_id: str | None = None,
        model: str | None = None,
        model_options: dict[str, Any] | None = None,
    ) -> Run[Any]:
        """Record a new run that is a copy of this one up to an entry, for `resume`, a worker or a server.

        `model` and `model_options` are as for `change_model`.
        """
        from jalon.statemachine.audit import fork

        changes = []
        if model is not None or model_options:
            from jalon.statemachine.agents import switching

            changes.append(switching.checked_change(model, model_options))
        await fork.fork(self._host, id, at, fork_id := self._id(fork_id), changes)
        return await self.inspect(fork_id)

    async def diagram(self, subject: str | Machine[Any]) -> str:
        """Mermaid text for a machine's table, or for the way that the run with this id took."""
        from jalon.statemachine.audit import diagram

        return await diagram.draw(self._host, subject)


def run(
    call: Call[T],
    *,
    db: Address | None = None,
    id: str | None = None,
    name: str | None = None,
    timeout: Duration | None = None,
    limits: Limits | None = None,
    tags: Tags | None = None,
    priority: int = 0,
    initiator: str | None = None,
    wait: bool = False,
    resources: Any = None,
) -> Run[T]:
    """The blocking form of `Engine.run`, for scripts."""
    core.refuse_while_importing()
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise InvalidInput("jalon.run blocks, so it can't be used in async code. Await engine.run(...) there.")
    with ExitStack() as in_any_case:

        async def main() -> Run[T]:
            async with Engine(db, resources=resources) as engine:
                # An interrupt inside asyncio itself can lose this task, and the program may go on.
                in_any_case.callback(engine._host.release)
                terms: dict[str, Any] = {"timeout": timeout, "limits": limits, "tags": tags, "priority": priority}
                return await engine.run(call, id=id, name=name, initiator=initiator, wait=wait, **terms)

        return run_loop(main())


async def list_unfinished(engine: Engine) -> list[str]:
    """The ids of the runs that a resume could go on with, oldest first."""
    rows = await engine._host.read(lambda reader: reader.runs(include_ended=True, but=scheduled.SCHEDULE))
    return [row.id for row in reversed(rows) if not row.final]


async def list_woken(engine: Engine) -> list[str]:
    """The ids of the ready runs that have a place at a limiter. There are none once the engine is draining."""
    limited = await engine._host.read(limiters.runs_with_tickets)
    return await engine.resumable(list(limited)) if limited and not engine._host.is_draining else []


def tokens_of(engine: Engine) -> "Tokens":
    from jalon.statemachine.tokens import Tokens

    return Tokens(engine._host)


async def list_obstacles(engine: Engine, id: str, request_ids: Sequence[str]) -> list[str]:
    """Why nothing will follow from the answers to these requests, if anything is known to be in the way."""
    from jalon.journal.queries.requests import places_in
    from jalon.statemachine.browsing.cards import read_cards
    from jalon.statemachine.browsing.obstacles import NoteBook

    host = engine._host
    cards = await host.read(
        lambda reader: read_cards(reader, places_in(reader, id, request_ids), NoteBook(), host.now())
    )
    return list(dict.fromkeys(card.obstacle for card in cards if card.obstacle))


def own_process(engine: Engine) -> None:
    """For the command line: the process has nothing else to do, so code that blocks its loop may be ended."""
    engine._host.watchdog.allow_interrupts()


def serving_task(engine: Engine) -> "asyncio.Task[None] | None":
    """It ends once the engine has been drained. None if the engine is not open, or serves nothing."""
    return engine._serving


def is_stalled(engine: Engine) -> bool:
    return engine._host.journal.is_stalled


def _path(given: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(given)))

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
from jalon.journal.queries import scheduled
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
    """Runs workflows on one journal, and manages their runs. Open it with `async with`.

    A method's `id` must be a run's complete id, which `find` can look up.

    Args:
        db: The journal, as a SQLite file's path or a PostgreSQL URL. The default is `$JALON_DB`, or else `journal.db`
            in `$JALON_HOME`.
        resources: Any object that steps need, such as clients or secrets. Steps find it in `jalon.current().resources`,
            and it is never recorded.
        clock: Leave this unset. For a clock that you control, use `jalon.testing.Engine`.
        serve: Workflows, machines and modules. While the engine is open, it executes their ready runs in the
            background. Leaving the block then drains the engine.
        concurrency: How many served runs execute at a time. The default is 100.
        on_event: A sync or async function. It receives a `RunEvent` whenever this engine opens a request or ends a run.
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
        """Return the complete id for an id, a unique part of an id, a run's name, or `"last"`.

        A name means the latest run with that name. Raises `UnknownRun` if no run matches, if several match, or if the
        run was pruned.
        """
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
        """Return a snapshot of a run. This reads the journal, and runs none of the run's code."""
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
        """Return a list of runs, newest first.

        Each item has the `id`, `name`, `workflow`, `created_at`, `state`, `reason`, `label`, `error`, `tags` and
        `status` of a `Run`. To list schedules, use `schedules.list`.

        Args:
            all: Whether to include finished runs. By default they are included only if you filter by `tags`, `state` or
                `workflow`.
            before: The id of the last run on the previous page.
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
        """Return the ids of the runs that are interrupted or ready to continue, among `ids` if you give them.

        A batch's pass is listed in place of its rows. Schedules are left out, because workers run them.
        """
        return [id for id in await super().resumable(ids) if not scheduled.is_schedule(id)]

    @property
    def schedules(self) -> "Schedules":
        """The journal's schedules, which start runs at set times. It has a method for each `jalon schedule` command."""
        from jalon.statemachine.schedules.service import Schedules

        return Schedules(self._host)

    async def tell(self, id: str, text: str, *, by: str | None = None) -> str | None:
        """Send a message to a run's agent, which receives it at its next turn, and return None.

        If the agent's goal is blocked on a question, the message answers it, and this returns the question's id.

        If the run is `done`, this records a new run that continues the conversation, and returns that run's id. Execute
        the new run with `resume` or a worker.
        """
        from jalon.statemachine.agents import linked, steering

        if await self._host.read(lambda reader: steering.has_finished(reader, id)):
            return await linked.record_follow_up(self._host, id, text, self._id(None))
        return await steering.tell(self._host, id, text, by)

    async def change_model(self, id: str, model: str | None = None, options: dict[str, Any] | None = None) -> None:
        """Send all of a run's later model calls to `model`, add `options` to them, or both.

        Raises `Refused` if a process is running the run, or if the run has finished.
        """
        from jalon.statemachine.agents import switching

        await switching.change_model(self._host, id, switching.checked_change(model, options))

    async def changes(self, id: str) -> "Changes":
        """Return the changes that a run's agents made with the Write and Edit tools, listed in the result's `files`.

        Changes made by Bash, custom tools or MCP tools are not covered.
        """
        from jalon.statemachine.agents import undoing

        return await undoing.list_changes(self._host, id, restore=False)

    async def undo(self, id: str) -> "Changes":
        """Restore the files that `changes` lists, except those that something else has changed since.

        The result's `files` says what happened to each file.
        """
        from jalon.statemachine.agents import undoing

        return await undoing.list_changes(self._host, id, restore=True)

    async def side(self, id: str, text: str, *, wait: bool = False, queue: bool = False) -> Run[Any]:
        """Ask a run's agent something in a separate, read-only run, and return that new run.

        The new run sees the first run's task and recent work. `wait` is the same as for `run`. With `queue=True`, the
        new run is only recorded, for `resume` or a worker to execute.
        """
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
        """Run `target` once for each row of a file, skipping the rows that an earlier call has finished.

        Each call is a *pass* over the batch, and a pass is itself a run. Returns that run, whose `counts` has the
        number of rows in each state. Every row is checked before any row runs.

        Args:
            target: A workflow, a `jalon.program` or a `jalon.agent`.
            file: A file's path, or any sync or async iterable of dicts or records. An iterable needs a `name`.
            task: For an agent, the template of each row's task, such as `"Summarise {url}"`.
            key: The column that identifies a row. Without it, a row is identified by its arguments.
            name: Identifies the batch. Without it, the batch is identified by the paths of its target and its file.
            concurrency: How many rows run at once.
            rate: How fast rows start, such as `"10/s"`.
            out: A file for the results. Its extension chooses the format.
            encoding: The text's encoding, if it isn't UTF-8 or UTF-16.
            delimiter: What separates cells: one character, or `"tab"`.
            decimal: The decimal mark, `"."` or `","`.
            date_format: How dates are written, in `strptime` codes.
            columns: Maps argument names to column headers.
            table: The table or view to read from a SQLite file.
            sql: A query that selects the rows from a SQLite file.
            no_totals: Treat rows that look like totals as data.
            max_failures: Start no more rows after this many new failures.
            retry_failed: Retry the rows that failed in earlier passes.
            rerun_changed: Run a changed row again, even if it has finished or had an effect.
            skip_invalid: Skip invalid rows, instead of refusing the whole file.
            limits: The limits of each row.
            max_cost: The most that the whole batch may spend, over all its passes.
            wait: Wait for rows that are waiting, instead of parking.
            queue: Only check and record the pass. You can then `resume` it, or a worker takes it after ten seconds.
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
        """Run a worker until you call `drain`. It executes every run that is pending, ready or interrupted.

        Each project's runs execute in a separate process, so they don't get this engine's `resources`.

        Args:
            concurrency: How many runs are active at once.
            root: The project's folder on this machine, if its runs were started in another folder.
            tell: A function that receives a run's id and a line of text about its progress.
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
        """Check that one run, or the whole journal, is unaltered.

        Returns a report with `ok`, `findings` and a `verdict`, which is `"intact"`, `"broken"` or `"unchecked"`.

        Args:
            id: The run to check, in any form that `find` accepts. The default is the whole journal.
            head: A hash that you saved earlier from `run.head`. The chain must still contain it.
            reindex: Also repair the index tables and the triggers. Without this, nothing is written.
            allow_plain: Accept runs that aren't keyed, although `JALON_AUDIT_KEY` is set.
        """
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
        """Check a folder that `export` wrote, and return a report as `verify` does.

        This needs no journal, so you can call it on the class. `head` is the run's head or the export's seal.
        """
        from jalon.statemachine.audit import verify_bundle

        return await asyncio.to_thread(verify_bundle.verify_bundle, _path(folder), head=head, allow_plain=allow_plain)

    async def export(self, id: str, out: str | os.PathLike[str]) -> "Bundle":
        """Write a run, finished or not, to a folder that can be read and verified without the journal.

        `out` must be new, empty, or an unmodified earlier export of the same run. The result has the run's `id` and
        `head`, and the export's `folder`, `files` and `seal`.
        """
        from jalon.statemachine.audit import bundle

        folder, now = _path(out), self._clock.now()
        return await self._host.maintain(lambda maintenance: bundle.export(maintenance, id, folder, now))

    async def export_trace(self, id: str, url: str) -> "Sent":
        """Send a run, finished or not, to an OpenTelemetry collector, with OTLP over HTTP.

        This needs the `otel` extra. The result has the `trace_id` and the number of `spans`.
        """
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
        """Remove finished runs from the journal. A pruned id never runs again.

        Give at least one of `older_than`, `ids` and `tags`. A run must meet every condition that you give. The result
        has `removed`, `freed_bytes` and `kept`, which maps the id of each run that was kept to the reason.

        Args:
            older_than: How long ago the run must have ended, such as `"30d"`.
            ids: The complete ids of the runs to remove.
            tags: Tags that the run must all have.
            failed: Also remove failed runs that a resume could retry.
            dry_run: Only report what would be removed.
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
        """Return a record of each pruned run, in order of removal, with its `id`, `workflow`, `outcome` and `head`."""
        from jalon.statemachine.audit import prune

        return await self._host.maintain(prune.list_pruned)

    async def backup(self, file: str | os.PathLike[str], *, replace: bool = False) -> "Backup":
        """Copy the journal, as it is at one instant, to a SQLite file.

        An existing file is never overwritten, unless it is an earlier backup and you pass `replace=True`. The result
        has `file`, `runs` and `size_bytes`.
        """
        from jalon.statemachine.audit import copying

        path = _path(file)
        return await self._host.maintain(lambda maintenance: copying.back_up(maintenance, path, replace=replace))

    async def migrate(self, to: str) -> "Migration":
        """Copy the journal to the PostgreSQL database at the URL `to`, which must have no runs.

        Nothing else may be using the journal. The result's `runs` is the number of runs copied.
        """
        from jalon.statemachine.audit import copying

        copy, now = locate(to), self._clock.now()
        return await self._host.maintain(lambda maintenance: copying.migrate(maintenance, copy, now))

    async def checkpoints(self, id: str, *, all: bool = False) -> "list[Place]":
        """Return a run's main journal entries, or every entry with `all=True`.

        Pass an entry's `seq` to `inspect_at` or `fork`. If a fork can't start at an entry, its `obstacle` says why.
        """
        from jalon.statemachine.audit import places

        return list(places.list_places((await places.read_whole(self._host, id)).entries, every_entry=all))

    async def inspect_at(self, id: str, seq: int) -> "Moment":
        """Return a run as it was just after the journal entry `seq`. This runs none of the run's code.

        The result has the `run` with its states and open requests, its `input`, its `steps`, and the `data` of each
        `Machine`.
        """
        from jalon.statemachine.audit import places

        return await places.moment(self._host, id, seq)

    async def replay(self, id: str, *, as_resume: bool = False, serve: Sequence[Servable] = ()) -> "Replayed":
        """Check the current code against a run's journal. This runs no step, and writes nothing.

        Returns a report whose `verdict` is `"identical"` or `"diverged"`. Its `divergence` shows the first difference,
        and `resumable` says whether the current code can resume the run.

        Args:
            as_resume: Check only what a resume would replay. By default, finished children and a machine's past states
                are checked too.
            serve: The code to check a served run against. Nothing is actually served.
        """
        from jalon.statemachine.audit import replay

        return await replay.replay(self._host, id, as_resume=as_resume, given=Served(serve))

    async def replay_all(
        self, *, as_resume: bool = False, serve: Sequence[Servable] = ()
    ) -> "dict[str, Replayed | JalonError]":
        """Replay every unfinished run, and return the reports by run id. The arguments are those of `replay`.

        If a run's code or entries can't be loaded, its value is the error that says why.
        """
        reports: dict[str, Replayed | JalonError] = {}
        for id in await list_unfinished(self):
            try:
                reports[id] = await self.replay(id, as_resume=as_resume, serve=serve)
            except JalonError as error:
                reports[id] = error
        return reports

    async def fork_effects(self, id: str, *, at: int) -> "list[Repeat]":
        """Return the effects that a fork at the entry `at` may repeat: those that the run started after it."""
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
        """Copy a run's entries up to the entry `at` into a new run, and return the new run.

        Continue the new run with `resume`, a worker or a serving engine. It may repeat the effects that `fork_effects`
        lists. `fork_id` sets its id, and `model` and `model_options` work as in `change_model`.
        """
        from jalon.statemachine.audit import fork

        changes = []
        if model is not None or model_options:
            from jalon.statemachine.agents import switching

            changes.append(switching.checked_change(model, model_options))
        await fork.fork(self._host, id, at, fork_id := self._id(fork_id), changes)
        return await self.inspect(fork_id)

    async def diagram(self, subject: str | Machine[Any]) -> str:
        """Return a Mermaid diagram, as text. Pass a `Machine` to draw its table, or a run's id to draw what it did."""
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
    """Run a workflow from synchronous code until it ends or parks, and return the run.

    This opens an `Engine` with `db` and `resources`, and passes the other arguments to `Engine.run`. Raises
    `InvalidInput` if you call it from async code.
    """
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


def _path(given: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(given)))

"""A pass over a file, as a run of its own that can be followed, stopped and resumed like any other."""

import asyncio
import itertools
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from jalon.journal.errors import JalonError, JournalError
from jalon.journal.format.entries import Failure, Target
from jalon.journal.queries import batches, limiters
from jalon.journal.rows import RunRow
from jalon.journal.sqlite.database import is_journal_file
from jalon.journal.store.store import Store
from jalon.specs.tables import RESULTS, Snapshot, check_output, output_format
from jalon.specs.text import InvalidFile
from jalon.statemachine.agents.entry import AgentFunction
from jalon.statemachine.batches import identity
from jalon.statemachine.batches.dispatcher import POLL_SECONDS, RowDispatcher
from jalon.statemachine.batches.plan import MOST_LISTED, Checker, Plan
from jalon.statemachine.batches.roster import Roster, Tally
from jalon.statemachine.batches.rows import GoAhead
from jalon.statemachine.batches.spec import Job, PassSpec
from jalon.statemachine.core import frontend, runs


class RowsFailed(JalonError):
    pass


class _Held:
    """What one process holds of a pass."""

    plan: Plan | None = None
    dispatcher: RowDispatcher | None = None

    async def aclose(self) -> None:
        if self.plan:
            self.plan.close()


@frontend.step(effect="none", name="batch")
async def _sweep(spec: PassSpec, number: int) -> Tally:
    """It has no effect of its own: each row's are in that row's run."""
    held, history, host, run_id = (
        frontend.run_cache().get(_Held, _Held),
        frontend.run_history(),
        runs.current_host(),
        frontend.current_run_id(),
    )
    if held.dispatcher is None:
        plan = held.plan = Plan()
        await host.read(lambda reader: plan.load(reader, spec.batch, run_id))
        skipped = itertools.islice((f"skipped: {item.problem}" for item in plan if item.problem), MOST_LISTED)
        for text in (*plan.heading.warnings, *skipped) if number == 0 else ():
            frontend.log(f"warning: {text}")
        queued = await host.read(lambda reader: limiters.parked_rows(reader, spec.batch))
        roster = await host.read(lambda reader: Roster(spec.batch, batches.rows_of(reader, spec.batch), plan, queued))
        held.dispatcher = RowDispatcher(spec, plan, roster)
    resumed = history.claim if history.claim and history.claim.lifts else None
    tally = await held.dispatcher.sweep(GoAhead((resumed or history.created).at, bool(resumed) or spec.retry_failed))
    failed, rows = tally.counts["error"], sum(tally.counts.values())
    if held.dispatcher.has_given_up and not tally.is_finished:
        raise RowsFailed(f"{failed:,} of {rows:,} rows, which reached --max-failures {spec.max_failures}")
    if failed and tally.is_finished:
        raise RowsFailed(f"{failed:,} of {rows:,} rows")
    return tally


@frontend.workflow(name="batch")
async def batch_pass(spec: PassSpec) -> dict[str, int]:
    """Stored passes rely on this name, and on these calls."""
    held, run_id = frontend.run_cache().get(_Held, _Held), frontend.current_run_id()

    async def has_news() -> bool:
        return held.dispatcher is None or await held.dispatcher.has_news()

    number = 0
    while not (tally := await _sweep(spec, number)).is_finished:
        if held.dispatcher and held.dispatcher.is_out_of_money:
            raise frontend.halt(_out_of_money(tally))
        await frontend.until(has_news, every_seconds=POLL_SECONDS)
        number += 1
    if held.dispatcher:
        # After the last sweep is on disk, since only another sweep would need the rows.
        await frontend.flush()
        if not frontend.is_lost():
            await runs.current_host().transact(lambda store: batches.discard_plan(store, run_id))
    return tally.counts


def _out_of_money(tally: Tally) -> Failure:
    spent, most = (frontend.show_amount(it) for it in (tally.cost, frontend.run_history().limits["max_cost"]))
    note = "Give the command again with a higher --max-cost, or raise it with: resume --limit max_cost=N"
    return Failure("budget", f"The batch has spent {spent}, and its limit is {most}", "CostBudgetExceeded", note=note)


def job_of(host: runs.Host, target: Any, task: str | None) -> Job:
    """From a workflow, or from an agent or a call of one, whose task is then replaced."""
    if isinstance(target, Job):
        return target
    if isinstance(target, frontend.Workflow):
        if task is not None:
            raise frontend.InvalidInput("A task is for an agent. A workflow gets the columns as its arguments.")
        return Job(host.served.target_of(target) or runs.target_of(target), target.name)
    if isinstance(target, frontend.WorkflowCall) and target.target and target.target.kind == "program" and task is None:
        from jalon.statemachine.strategies.launch import for_each_row

        compiled = for_each_row(target)
        return Job(target.target, compiled.name, compiled.cwd, msgspec.to_builtins(compiled.given))
    call = target() if isinstance(target, AgentFunction) else target
    if not isinstance(call, frontend.WorkflowCall) or call.target is None or "task" not in call.given:
        raise frontend.InvalidInput(
            f"A batch runs a workflow, not yet called, a jalon.program or a jalon.agent; not {target!r}."
        )
    if task is None:
        raise frontend.InvalidInput('An agent needs a task that names columns, as in --task "Summarise {url}".')
    # A cell that starts with /loop is data. Only the task's own start can be a command.
    as_data = {} if task.lstrip().startswith("/") else {"verbatim": True}
    return Job(call.target, call.name, call.cwd, {**call.given, **call.more_input, **as_data}, task)


async def record_pass(
    host: runs.Host, spec: PassSpec, name: str, limits: frontend.Limits, rows: Snapshot | None
) -> str:
    """Check every row, then record a pending pass in place of any that is unfinished."""
    workflow = host.load(spec.job.target)
    run_id, now = runs.new_id(host.now()), host.now
    spec = await host.read(lambda reader: identity.with_naming(reader, spec))
    await host.read(lambda reader: identity.earlier_passes(reader, spec, name))

    def record(store: Store) -> list[RunRow]:
        store.lock_batch(spec.batch)
        earlier = identity.earlier_passes(store, spec, name)
        if spec.job.fixed and (before := batches.passes(store, spec.batch)):
            from jalon.statemachine.agents.switching import change_model_of_rows

            change_model_of_rows(
                store, spec.batch, identity.spec_of(store, before[-1]).job.fixed, spec.job.fixed, now()
            )
        call = batch_pass(spec)
        call.target = Target("batch", "batch_pass", module=__name__, root=spec.job.target.root, needs=spec.job.target)
        call.cwd, call.is_reserved = spec.job.cwd, True
        created = runs.describe_run(call, now(), name=name, limits=limits, tags=spec.tags)
        created.pass_of, created.priority = spec.batch, spec.priority
        batches.save_plan(store, spec.batch, run_id, file)
        store.create(run_id, created, own=False)
        return earlier

    try:
        if spec.out:
            await asyncio.to_thread(_check_out, spec, Path(spec.out))
        with tempfile.TemporaryFile() as file:
            spec = await asyncio.to_thread(lambda: Checker(spec, workflow, rows).write_plan(file, run_id))
            if last := await host.read(
                lambda it: [identity.spec_of(it, row) for row in batches.passes(it, spec.batch)[-1:]]
            ):
                await asyncio.to_thread(identity.refuse_other_reading, name, last[0], spec, workflow, rows)
            earlier = await host.transact(record)
    except InvalidFile as error:
        raise frontend.InvalidInput(str(error)) from None
    except OSError as error:
        raise JournalError(f"Can't keep the rows in a temporary file: {error}. Nothing was run.") from None
    for row in earlier:
        await runs.request_cancel(host, row.id, clean_up=False, note=f"The pass {run_id} took over.")
    return run_id


def _check_out(spec: PassSpec, out: Path) -> None:
    if is_journal_file(out):
        raise frontend.InvalidInput(f"{out} is a Jalon journal, and was left as it is. Write the results elsewhere.")
    is_other_table = output_format(out) == "sqlite" and (spec.options.get("table") or "").casefold() != RESULTS
    if spec.out == spec.file and not is_other_table:
        raise frontend.InvalidInput(f"{spec.out} is the input file. Write the results to another.")
    check_output(out)

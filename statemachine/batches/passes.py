"""A pass over a file, as a run of its own that can be followed, stopped and resumed like any other."""

import asyncio
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from jalon.journal import queue
from jalon.journal.entries import Target
from jalon.journal.errors import JalonError
from jalon.journal.rows import RunRow
from jalon.specs.errors import InvalidFile
from jalon.specs.tables import check_output
from jalon.statemachine.agents.entry import Launcher
from jalon.statemachine.batches.plan import Plan
from jalon.statemachine.batches.roster import Roster, Tally
from jalon.statemachine.batches.rows import Licence
from jalon.statemachine.batches.spec import Job, PassSpec, short_digest
from jalon.statemachine.batches.sweeper import POLL_SECONDS, Sweeper
from jalon.statemachine.core import control, creation, targets, toolkit
from jalon.statemachine.core.errors import InvalidInput, RunOwned
from jalon.statemachine.core.flights import current
from jalon.statemachine.core.host import Host
from jalon.statemachine.core.live import LiveRun
from jalon.statemachine.core.recorded import log
from jalon.statemachine.core.steps import step
from jalon.statemachine.core.workflows import Workflow, WorkflowCall, workflow

if TYPE_CHECKING:
    from jalon.journal.reader import Reader


class RowsFailed(JalonError):
    pass


class _Held:
    """What one process holds of a pass. Its plan may come from the check that was made before recording it."""

    plan: Plan | None = None
    sweeper: Sweeper | None = None

    async def aclose(self) -> None:
        if self.plan:
            self.plan.close()
        self.plan = self.sweeper = None


async def _make_plan(spec: PassSpec) -> Plan:
    targets.load(spec.job.target)
    try:
        if spec.out:
            check_output(Path(spec.out))
        return await asyncio.to_thread(Plan, spec)
    except InvalidFile as error:
        raise InvalidInput(str(error)) from None


def _held(run: LiveRun) -> _Held:
    return run.attachments.get(_Held, lambda: run.host.attachments.take((_Held, run.id)) or _Held())


@step(effect="none", name="rows")
async def _sweep(spec: PassSpec, number: int) -> Tally:
    """It has no effect of its own: each row's are in that row's run."""
    run = current().machine.run
    held = _held(run)
    if held.sweeper is None:
        plan = held.plan = held.plan or await _make_plan(spec)
        for text in (*plan.job.warnings, *(f"skipped {problem}" for problem in plan.problems)):
            log(f"warning: {text}")
        roster = await run.host.journal.read(lambda reader: Roster(spec.batch, queue.rows_of(reader, spec.batch), plan))
        held.sweeper = Sweeper(run, spec, plan, roster)
    is_resumed = bool(run.history.claim and run.history.claim.lifts)
    is_new = number == 0 and current().attempt == 1
    tally = await held.sweeper.sweep(Licence(is_resumed or is_new, is_resumed or (is_new and spec.retry_failed)))
    failed, rows = tally.counts["error"], sum(tally.counts.values())
    if held.sweeper.has_given_up and not tally.is_finished:
        raise RowsFailed(f"{failed:,} of {rows:,} rows failed, and it stopped at {spec.max_failures} new failures")
    if failed and tally.is_finished:
        raise RowsFailed(f"{failed:,} of {rows:,} rows failed")
    return tally


@workflow(name="batch")
async def batch_pass(spec: PassSpec) -> dict[str, int]:
    """Stored passes rely on this name, and on these calls."""
    held = _held(toolkit.running_machine().run)

    async def has_news() -> bool:
        return held.sweeper is None or await held.sweeper.has_news()

    number = 0
    while not (tally := await _sweep(spec, number)).is_finished:
        await toolkit.until(has_news, every_seconds=POLL_SECONDS)
        number += 1
    return tally.counts


def job_of(target: Any, task: str | None) -> Job:
    """From a workflow, or from an agent or a call of one, whose task is then replaced."""
    if isinstance(target, Job):
        return target
    if isinstance(target, Workflow):
        if task is not None:
            raise InvalidInput("A task is for an agent. A workflow gets the columns as its arguments.")
        return Job(targets.target_of(target), target.name)
    call = target() if isinstance(target, Launcher) else target
    if not isinstance(call, WorkflowCall) or call.target is None or "task" not in call.given:
        raise InvalidInput(f"A batch runs a workflow, not yet called, or a jalon.agent; not {target!r}.")
    if task is None:
        raise InvalidInput('An agent needs a task that names columns, as in --task "Summarise {url}".')
    return Job(call.target, call.name, call.cwd, {**call.given, **call.more_input}, task)


def name_of(job: Job, file: Path, given: str | None) -> str:
    if given is not None:
        creation.check_name("name", given)
        return given
    what = os.path.abspath(job.fixed["file"]) if job.task is not None else f"{job.target.file}:{job.name}"
    stem = "".join(letter if letter.isalnum() else "_" for letter in file.stem[:40])
    return f"{stem}-{short_digest(f'{what} {file}', 8)}"


async def record_pass(host: Host, spec: PassSpec, name: str) -> str:
    """Check every row, then record a pending pass in place of any that is unfinished."""
    if spec.out == spec.file:
        raise InvalidInput(f"{spec.out} is the input file. Write the results to another.")
    earlier = await host.journal.read(lambda reader: _earlier_passes(reader, spec, name))
    run_id = creation.new_id(host.clock.now())
    host.attachments.get((_Held, run_id), _Held).plan = await _make_plan(spec)
    call = batch_pass(spec)
    call.target = Target("batch", "batch_pass", module=__name__, root=spec.job.target.root)
    call.cwd = spec.job.cwd
    created = creation.describe_run(call, host.clock.now(), name=name)
    created.pass_of = spec.batch
    for row in earlier:
        await control.request_cancel(host, row.id, clean_up=False, note=f"The pass {run_id} took over.")
    await host.create(run_id, created, batch_pass, None)
    return run_id


def _earlier_passes(reader: "Reader", spec: PassSpec, name: str) -> list[RunRow]:
    """Those that would go on. Refuses what would run this batch's rows a second time, or pass them off as run."""
    passes = queue.passes(reader, spec.batch)
    for row in passes:
        if row.is_owned:
            raise RunOwned(
                f"The batch {name} is being run, as {row.id}. Follow it with: jalon workflow {row.id} --watch"
            )
    if passes:
        was = msgspec.json.decode(reader.creation(passes[-1].id).input, type=dict[str, PassSpec])["spec"]
        if was.job.name != spec.job.name:
            raise InvalidInput(
                f"The batch {name} runs {was.job.name}, not {spec.job.name}. Give this one another --name."
            )
        if _folded(was.key) != _folded(spec.key):
            how = f"--key {was.key}" if was.key else "their content, with no --key"
            raise InvalidInput(
                f"The batch {name} knows its rows by {how}, so all would run again. Keep to that, or give a new --name."
            )
    return [row for row in passes if row.state not in ("done", "error")]


def _folded(key: str | None) -> str:
    return "".join(filter(str.isalnum, key or "")).casefold()

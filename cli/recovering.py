"""`resume --all`. Each project's runs get a process of their own, with its modules and working directory."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from jalon.cli import foreground
from jalon.cli.context import PARKED, STOPPED, as_command, exit_code_of, listing, with_engine
from jalon.cli.foreground import Manner
from jalon.cli.terminal import complain, note, print_json
from jalon.journal.errors import JalonError
from jalon.statemachine.core.engine import relocation
from jalon.statemachine.core.views.run import Run, history_of
from jalon.statemachine.engine import Engine
from jalon.statemachine.engine_access import list_woken
from jalon.statemachine.workers import pool


def resume_all(only: Sequence[str] | None, manner: Manner, root: Path | None = None) -> NoReturn:
    async def main(engine: Engine) -> list[dict[str, Any]]:
        projects, unreadable = await pool.group_by_project(await engine.resumable(only), engine.inspect, root)
        reports = [_report(run_id, error, Manner()) for run_id, error in unreadable.items()]
        if len(projects) > 1:
            arguments = [root and str(root), manner.stays, manner.quiet, only is None]
            return reports + await pool.map_projects(
                engine.location, projects, _in_child, arguments, on_death=_report_death, forwards_signals=True
            )
        for project, run_ids in projects.items():
            reports += await _here(engine, project.folder, run_ids, root, manner, only is None)
        return reports

    reports = listing(main)
    if manner.as_json:
        print_json(reports)
    elif not reports and not manner.quiet:
        note("No run is interrupted or ready. Any that are served are left to the engines that serve them.")
    codes = {report["exitCode"] for report in reports}
    foreground.leave(next((code for code in (1, 2, STOPPED, PARKED) if code in codes), 0))


def _in_child(
    db: str,
    reply: pool.Reply,
    folder: str,
    run_ids: list[str],
    root: str | None,
    stays: bool,
    quiet: bool,
    is_all: bool,
) -> None:
    manner = Manner(stays, as_json=True, quiet=quiet)
    with as_command(db):
        reply(with_engine(_here, folder, run_ids, Path(root) if root else None, manner, is_all))
    foreground.leave_if_steps_remain(0)


async def _here(
    engine: Engine, folder: str, run_ids: list[str], root: Path | None, manner: Manner, is_all: bool
) -> list[dict[str, Any]]:
    endings: dict[str, Run[Any] | JalonError]
    try:
        if root:
            relocation.current = pool.Project.of(history_of(await engine.inspect(run_ids[0])).created, root).relocation
        foreground.enter_folder(run_ids[0], folder)
    except JalonError as error:
        endings = dict.fromkeys(run_ids, error)
    else:
        if not manner.quiet:
            note(f"Resuming {len(run_ids):,} in {folder}")
        with foreground.stdout_kept_clean(manner.as_json):
            work = (
                _with_followers(engine, run_ids, root, manner)
                if is_all
                else engine.resume_all(run_ids, wait=manner.stays)
            )
            task = foreground.under_signals(engine, work)
            await asyncio.wait([task])
        foreground.leave_if_stalled(engine, task)
        endings = {run_id: await engine.inspect(run_id) for run_id in run_ids} if task.cancelled() else task.result()
    return [_report(run_id, ending, manner) for run_id, ending in endings.items()]


async def _with_followers(
    engine: Engine, run_ids: list[str], root: Path | None, manner: Manner
) -> dict[str, Run[Any] | JalonError]:
    """Go on to the project's runs whose turn comes at a limiter meanwhile, for as long as some come to an end."""
    project = pool.Project.of(history_of(await engine.inspect(run_ids[0])).created, root)
    endings = latest = await engine.resume_all(run_ids, wait=manner.stays)
    while any(isinstance(run, Run) and run.state in ("done", "error") for run in latest.values()):
        projects, _ = await pool.group_by_project(await list_woken(engine), engine.inspect, root)
        latest = await engine.resume_all(projects.get(project, []), wait=manner.stays)
        endings |= latest
    return endings


def _report(run_id: str, ending: Run[Any] | JalonError, manner: Manner) -> dict[str, Any]:
    if isinstance(ending, JalonError):
        complain(f"{run_id}: {ending}")
        known = {"id": run_id, "exitCode": exit_code_of(ending), "error": str(ending), "requests": []}
        return dict.fromkeys(foreground.REPORT_KEYS) | known
    if ending.error or not manner.quiet:
        note(f"{run_id}: {ending.label}" + (f": {ending.error}" if ending.error else ""))
    return foreground.summary(ending)


def _report_death(run_id: str, status: int) -> dict[str, Any]:
    death = JalonError(f"The process that was resuming it ended with status {status}. Resume again.")
    return _report(run_id, death, Manner())

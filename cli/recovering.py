"""`resume --all`. Each project's runs get a process of their own, with its modules and working directory."""

import asyncio
import json
import signal
import subprocess
from collections.abc import Sequence
from typing import Any, NoReturn

from jalon.cli import foreground
from jalon.cli.background import by_project, own_command
from jalon.cli.context import PARKED, STOPPED, context, exit_code_of, with_engine
from jalon.cli.foreground import Manner
from jalon.cli.terminal import complain, note, print_json
from jalon.journal.errors import JalonError
from jalon.statemachine.core.views.run import Run
from jalon.statemachine.engine import Engine

Endings = dict[str, Run[Any] | JalonError]


def resume_all(only: Sequence[str] | None, manner: Manner) -> NoReturn:
    async def main(engine: Engine) -> list[dict[str, Any]]:
        projects, unreadable = await by_project(engine, await engine.resumable(only))
        reports = [_report(run_id, error, Manner()) for run_id, error in unreadable.items()]
        if len(projects) > 1:
            return reports + await _in_processes(list(projects.values()), manner)
        for (folder, _), run_ids in projects.items():
            reports += await _here(engine, folder, run_ids, manner)
        return reports

    reports = with_engine(main) if context.journal.exists() else []
    if manner.as_json:
        print_json(reports)
    elif not reports and not manner.quiet:
        note("No run is interrupted or ready.")
    codes = {report["exitCode"] for report in reports}
    foreground.leave(next((code for code in (1, 2, STOPPED, PARKED) if code in codes), 0))


async def _here(engine: Engine, folder: str, run_ids: list[str], manner: Manner) -> list[dict[str, Any]]:
    endings: Endings
    try:
        foreground.enter_folder(run_ids[0], folder)
    except JalonError as error:
        endings = dict.fromkeys(run_ids, error)
    else:
        if not manner.quiet:
            note(f"Resuming {len(run_ids):,} in {folder}")
        with foreground.stdout_kept_clean(manner.as_json):
            task = foreground.under_signals(engine, engine.resume_all(run_ids, wait=manner.stays))
            await asyncio.wait([task])
        foreground.leave_if_stalled(engine, task)
        endings = {run_id: await engine.inspect(run_id) for run_id in run_ids} if task.cancelled() else task.result()
    return [_report(run_id, ending, manner) for run_id, ending in endings.items()]


def _report(run_id: str, ending: Run[Any] | JalonError, manner: Manner) -> dict[str, Any]:
    if isinstance(ending, JalonError):
        complain(f"{run_id}: {ending}")
        known = {"id": run_id, "exitCode": exit_code_of(ending), "error": str(ending), "requests": []}
        return dict.fromkeys(foreground.REPORT_KEYS) | known
    if ending.error or not manner.quiet:
        note(f"{run_id}: {ending.label}" + (f": {ending.error}" if ending.error else ""))
    return foreground.summary(ending)


async def _in_processes(projects: list[list[str]], manner: Manner) -> list[dict[str, Any]]:
    flags = ["--all", "--ids-from-stdin", "--json", *["--no-wait"] * (not manner.stays), *["--quiet"] * manner.quiet]
    processes = [
        # In groups of their own, or Ctrl-C would reach them twice: from the terminal and from us.
        await asyncio.create_subprocess_exec(
            *own_command("resume", flags), stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        )
        for _ in projects
    ]

    def pass_on(number: int) -> None:
        for process in processes:
            if process.returncode is None:
                process.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, pass_on, number)
    reports = await asyncio.gather(*map(_reports_of, processes, projects))
    return [report for project in reports for report in project]


async def _reports_of(process: asyncio.subprocess.Process, run_ids: list[str]) -> list[dict[str, Any]]:
    output, _ = await process.communicate("\n".join(run_ids).encode())
    if output:
        return list(json.loads(output))
    death = JalonError(f"The process that was resuming it ended with status {process.returncode}. Resume again.")
    return [_report(run_id, death, Manner()) for run_id in run_ids]

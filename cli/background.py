"""Running a `jalon` command in another process, which outlives this one."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from jalon.cli.context import context, with_engine
from jalon.cli.terminal import note, print_json, safe
from jalon.statemachine.core.engine.host import POLL_SECONDS
from jalon.statemachine.engine import Engine


def own_command(verb: str, arguments: Sequence[str]) -> list[str]:
    # -P: a user's own `jalon.py` or `typer.py` in the working directory must not be taken for ours.
    return [sys.executable, "-P", "-m", "jalon.cli", verb, "--db", str(context.journal), *arguments]


def detach_recorded(run_id: str, *, no_wait: bool, as_json: bool) -> NoReturn:
    """Go on in the background as `run` would here: a known run's stop or failure is not lifted."""
    detach(run_id, [run_id, "--lift-nothing", *["--no-wait"] * no_wait], as_json=as_json)


def detach(run_id: str | None, arguments: Sequence[str], *, as_json: bool) -> NoReturn:
    """Return once the other process has the run, or with its complaint if it couldn't take it."""
    log_file = context.log_file(run_id or "resume --all")
    for folder in (log_file.parent.parent, log_file.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    async def launch(engine: Engine) -> tuple[subprocess.Popen[bytes], bool]:
        before = (await engine.inspect(run_id)).head if run_id else None
        process = subprocess.Popen(
            own_command("resume", arguments), stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        while run_id:
            has_exited = process.poll() is not None
            run = await engine.inspect(run_id)
            if run.head != before or has_exited:
                return process, run.head == before and process.returncode in (1, 2)
            await asyncio.sleep(POLL_SECONDS)
        return process, False

    with open(log_file, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as log:
        start = log.tell()
        process, has_failed = with_engine(launch)
        if has_failed:
            log.seek(start)
            sys.stderr.write(safe(log.read().decode(errors="replace")))
            raise typer.Exit(process.returncode)
    if as_json:
        print_json({"id": run_id, "pid": process.pid})
    else:
        print(run_id or process.pid)
        follow = f"Follow it with: {context.command('logs', run_id, '-f')}" if run_id else f"Output: {log_file}"
        note(f"Detached as process {process.pid}. {follow}")
    raise typer.Exit

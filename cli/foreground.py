"""Running runs in this process: signals, progress, and the report when they end."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final, NamedTuple, NoReturn, TypeVar

import typer

from jalon.cli import display
from jalon.cli.context import STOPPED, exit_code_of, with_engine
from jalon.cli.progress import Progress
from jalon.cli.terminal import complain, line, log, print_json, print_result
from jalon.statemachine.core.engine.event_loop import on_signal
from jalon.statemachine.core.engine.loading import MOVED
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.runtime.threads import STEP_THREADS
from jalon.statemachine.core.views.run import Run, history_of, input_warnings
from jalon.statemachine.engine import Engine
from jalon.statemachine.engine_access import is_stalled, own_process

T = TypeVar("T")

REPORT_KEYS: Final = ("id", "state", "label", "reason", "exitCode", "result", "error", "requests")


class Manner(NamedTuple):
    """How a command runs and reports. With `stays` it waits for answers and timers, and without it the run parks."""

    stays: bool = True
    as_json: bool = False
    quiet: bool = False
    json_keys: tuple[str, ...] | None = None
    result_as_json: bool = False
    has_used_stdin: bool = False


@contextmanager
def stdout_kept_clean(wanted: bool) -> Iterator[None]:
    """Send what steps and their commands print to stderr, so that stdout holds our JSON alone."""
    if not wanted:
        yield
        return
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def enter_folder(run_id: str, folder: str) -> None:
    try:
        os.chdir(folder)
    except OSError as error:
        raise InvalidInput(
            f"Run {run_id} works in {folder}, which can't be entered: {error.strerror}. {MOVED}"
        ) from None


def enter_folder_of(run: Run[Any]) -> None:
    if not (history_of(run).is_final or history_of(run).served):
        enter_folder(run.id, history_of(run).created.cwd)


def under_signals(engine: Engine, work: Awaitable[T]) -> "asyncio.Future[T]":
    """Ctrl-C stops the runs that `work` holds, and SIGTERM drains them."""
    task = asyncio.ensure_future(work)

    def interrupt() -> None:
        # With nothing left to stop, only steps' threads can be keeping the process.
        if not task.cancel():
            leave_now(STOPPED)

    on_signal(signal.SIGINT, interrupt)
    on_signal(signal.SIGTERM, engine.drain)
    own_process(engine)
    return task


def write_pointer(run: Run[Any], file: Path | None) -> Run[Any]:
    if file:
        from jalon.statemachine.strategies import pointers

        pointers.write_pointer(file, run)
    return run


def resume_and_exit(
    which: str | Callable[[Engine], Awaitable[Run[Any]]], manner: Manner, *, pointer: Path | None = None, **options: Any
) -> NoReturn:
    """Resume a run, report how it ended, and exit with its code.

    `which` is the run's id, or a function that records the run. `options` are those of `Engine.resume`.
    """

    async def resume(engine: Engine, run_id: str) -> Run[Any]:
        return write_pointer(await engine.resume(run_id, wait=manner.stays, **options), pointer)

    async def main(engine: Engine) -> int:
        if isinstance(which, str):
            run_id = which
        else:
            enter_folder_of(recorded := await which(engine))
            run_id = recorded.id
        progress = (
            None
            if manner.quiet
            else Progress(engine, run_id, stays=manner.stays, may_ask=manner.has_used_stdin or os.isatty(0))
        )
        if progress:
            await progress.skip_the_past()
        with stdout_kept_clean(manner.as_json or manner.result_as_json):
            task: asyncio.Future[Any] = under_signals(engine, resume(engine, run_id))
            await (progress.show_until(task) if progress else asyncio.wait([task]))
        if task.cancelled():
            engine.drain()
        leave_if_stalled(engine, task)
        run = await engine.inspect(run_id) if task.cancelled() else task.result()
        report(run, manner)
        if run.is_owned:
            leave_now(exit_code_of(run))
        if manner.as_json:
            # Runs that this one started may still print.
            os.dup2(2, 1)
        return exit_code_of(run)

    leave(with_engine(main))


def leave_if_stalled(engine: Engine, work: "asyncio.Future[Any]") -> None:
    if work.cancelled() and is_stalled(engine):
        complain("The journal can't take the stop now, so the work is left as a crash would leave it. Resume it later.")
        leave_now(STOPPED)


def summary(run: Run[Any]) -> dict[str, Any]:
    whole = run.to_json() | {"exitCode": exit_code_of(run)}
    keys = (*REPORT_KEYS, "counts", "verification", "cutShort", "warning", "rounds", "unreadSignals", "unpriced")
    said = {key: whole[key] for key in ("tags", "status", "cost") if whole[key]}
    said |= {"waitingFor": whole["waitingFor"]} if any("why" in wait for wait in run.waiting_for) else {}
    return {key: whole[key] for key in keys if key in whole} | said


def report(run: Run[Any], manner: Manner) -> None:
    lines = [] if manner.quiet else [line(""), display.headline(run), *display.tree(run, most=12)]
    if not (manner.quiet and manner.as_json):
        lines += display.outcome(run, most=20, told=input_warnings(history_of(run)))
    log(*lines)
    if manner.as_json:
        print_json({key: value for key, value in summary(run).items() if key in (manner.json_keys or [key])})
    elif (run.state == "done" and run.counts is None) or "result" in run.root.about:
        print_result(summary(run)["result"], as_json=manner.result_as_json)


def leave(code: int) -> NoReturn:
    leave_if_steps_remain(code)
    raise typer.Exit(code)


def leave_if_steps_remain(code: int) -> None:
    for thread in threading.enumerate():
        if thread.name.startswith(STEP_THREADS):
            thread.join(0.2)
            if thread.is_alive():
                leave_now(code)


def leave_now(code: int) -> NoReturn:
    """Only the end of the process ends a step's thread. The journal already says all there is to say."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)

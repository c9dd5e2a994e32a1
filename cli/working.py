"""`worker`, and draining at a signal, which `ui` does too."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Final

import typer

from jalon.cli.context import Db, context
from jalon.cli.terminal import line, log
from jalon.common.wording import local_time
from jalon.journal.errors import Unreachable
from jalon.statemachine.core.engine.event_loop import run_loop
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.engine import Engine

commands = typer.Typer()

DRAINING: Final = "Draining: the steps in flight may end. Ctrl-C again leaves them cut short."
# Between attempts to reach a server that is down at the start.
_FIRST_PAUSE_SECONDS: Final = 0.25
_LONGEST_PAUSE_SECONDS: Final = 10.0


@commands.command()
def worker(
    concurrency: Annotated[int, typer.Option(metavar="N", help="Runs at a time.")] = 16,
    root: Annotated[
        str | None, typer.Option(metavar="DIR", help="The project's folder here, if its runs were started at another.")
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Say nothing of runs that end well or park.")] = False,
    db: Db = None,
) -> None:
    """Take pending runs, wake parked ones and recover interrupted ones, until SIGTERM or Ctrl-C drains it.

    Example: jalon worker --concurrency 8
    """

    def tell(run_id: str, news: str) -> None:
        if not (quiet and news.startswith(("done", "waiting"))):
            time = local_time(datetime.now())
            log(line((f"{time} ", "dim"), (run_id, "bold"), ": ", " ".join(news.split())))

    async def work() -> None:
        engine, is_draining = Engine(context.journal), asyncio.Event()

        def drain() -> None:
            is_draining.set()
            log(line(DRAINING))

        drain_at_signal(drain)
        draining, pause = asyncio.create_task(is_draining.wait()), _FIRST_PAUSE_SECONDS
        while not is_draining.is_set():
            try:
                async with engine:
                    draining.add_done_callback(lambda _: _drain(engine))
                    if not quiet:
                        log(line(f"Working on {engine.location}"))
                    await engine.work(concurrency=concurrency, root=root, tell=tell)
                    return
            except Unreachable as error:
                tell("journal", f"still trying. {error}")
            await asyncio.wait([draining], timeout=pause)
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    run_loop(work())


def _drain(engine: Engine) -> None:
    # It may have closed by then.
    with suppress(InvalidInput):
        engine.drain()


def drain_at_signal(drain: Callable[[], None]) -> None:
    """At SIGTERM or Ctrl-C. After that, Ctrl-C ends the process at once."""
    loop = asyncio.get_running_loop()

    def handle() -> None:
        loop.remove_signal_handler(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        drain()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, handle)

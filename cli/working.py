"""`worker`."""

import asyncio
import signal
from contextlib import suppress
from datetime import datetime
from typing import Annotated

import typer
from rich.text import Text

from jalon.cli import display
from jalon.cli.context import Db, with_engine
from jalon.cli.terminal import line, show
from jalon.statemachine.engine import Engine

commands = typer.Typer()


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

    def say(text: Text) -> None:
        # A log reader that has gone away is no reason for a worker to end, or to fail to.
        with suppress(OSError):
            show([text], stderr=True)

    def tell(run_id: str, news: str) -> None:
        if not (quiet and news.startswith(("done", "waiting"))):
            time = display.local_time(datetime.now())
            say(line((f"{time} ", "dim"), (run_id, "bold"), ": ", " ".join(news.split())))

    async def work(engine: Engine) -> None:
        loop = asyncio.get_running_loop()

        def drain() -> None:
            engine.drain()
            loop.remove_signal_handler(signal.SIGINT)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            say(line("Draining: the steps in flight may end. Ctrl-C again leaves them cut short."))

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, drain)
        if not quiet:
            say(line(f"Working on {engine.location}"))
        await engine.work(concurrency=concurrency, root=root, tell=tell)

    with_engine(work)

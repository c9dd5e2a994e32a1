"""`worker`, and draining at a signal, which `ui` does too."""

import asyncio
import inspect
import os
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from datetime import datetime
from typing import Annotated, Any, Final, cast

import typer

from jalon.cli.context import Db, context
from jalon.cli.running import Root
from jalon.cli.terminal import line, log
from jalon.common.signatures import signature_of
from jalon.common.wording import local_time
from jalon.journal.errors import Unreachable
from jalon.journal.location import DB_VARIABLE
from jalon.statemachine.core.engine import loading
from jalon.statemachine.core.engine.event_loop import run_loop
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.engine import Engine
from jalon.statemachine.engine_access import serving_task

commands = typer.Typer()

DRAINING: Final = "Draining: the steps in flight may end. Ctrl-C again leaves them cut short."
_AN_APP: Final = (
    "--app names a function with no arguments that gives an async context manager, which yields a "
    "jalon.Engine(serve=[...])."
)
# Between attempts to reach a server that is down at the start.
_FIRST_PAUSE_SECONDS: Final = 0.25
_LONGEST_PAUSE_SECONDS: Final = 10.0


@commands.command()
def worker(
    app: Annotated[
        str | None,
        typer.Option(metavar="MODULE:NAME", help="Serve here, with the engine that this async context manager yields."),
    ] = None,
    concurrency: Annotated[int | None, typer.Option(metavar="N", help="Runs at a time. Default: 16.")] = None,
    root: Root = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Say nothing of runs that end well or park.")] = False,
    db: Db = None,
) -> None:
    """Take pending runs, wake parked ones and recover interrupted ones, until SIGTERM or Ctrl-C drains it.

    Example: jalon worker --concurrency 8

    Example: jalon worker --app shop.service:open_engine
    """
    if app is not None:
        if concurrency is not None or root is not None:
            raise InvalidInput(
                "With --app, leave out --concurrency and --root: the engine has its own, and finds its code by name."
            )
        if db is not None:
            os.environ[DB_VARIABLE] = context.journal.url or str(context.journal)
        run_loop(_serve(app, _load_app(app), has_db=db is not None, quiet=quiet))
        return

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
                    await engine.work(concurrency=16 if concurrency is None else concurrency, root=root, tell=tell)
                    return
            except Unreachable as error:
                tell("journal", f"still trying. {error}")
            await asyncio.wait([draining], timeout=pause)
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    run_loop(work())


def _load_app(reference: str) -> Callable[[], Any]:
    place, _, name = reference.rpartition(":")
    if not (place and name):
        raise InvalidInput(f"--app takes a module and a function, as in shop.service:open_engine, not {reference!r}.")
    function = getattr(loading.import_place(place, name)[0], name, None)
    if not callable(function):
        raise InvalidInput(f"{place} has no function {name}. {_AN_APP}")
    try:
        signature_of(function).bind()
    except TypeError:
        raise InvalidInput(f"{reference} needs arguments. {_AN_APP}") from None
    return cast(Callable[[], Any], function)


async def _serve(reference: str, function: Callable[[], Any], *, has_db: bool, quiet: bool) -> None:
    if not isinstance(manager := function(), AbstractAsyncContextManager):
        if inspect.iscoroutine(manager):
            manager.close()
        raise InvalidInput(f"{reference} gave a {type(manager).__name__}. {_AN_APP}")
    is_draining = asyncio.Event()
    drain_at_signal(is_draining.set)
    async with manager as engine:
        if not isinstance(engine, Engine) or (serving := serving_task(engine)) is None:
            raise InvalidInput(f"{reference} did not yield an open engine that serves anything. {_AN_APP}")
        if has_db and engine.location != context.journal:
            raise InvalidInput(
                f"{reference} opens {engine.location}, which is not the journal that --db names. Leave one out."
            )
        if not quiet:
            log(line(f"Serving on {engine.location}"))
        await asyncio.wait([serving, asyncio.create_task(is_draining.wait())], return_when=asyncio.FIRST_COMPLETED)
        log(line(DRAINING))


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

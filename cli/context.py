"""What every command shares: the journal that it works on, its common options, and the exit codes."""

import os
import shlex
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Concatenate, Final, ParamSpec, TypeVar

import typer

from jalon.cli.terminal import complain, complain_of, prepare_streams
from jalon.journal.errors import InvalidJournal, JalonError
from jalon.journal.journal import journal_exists
from jalon.journal.location import Location, locate, log_file
from jalon.specs.text import InvalidFile
from jalon.statemachine.core.engine.event_loop import run_loop
from jalon.statemachine.core.errors import InvalidInput, UnknownRun
from jalon.statemachine.core.views.run import Run
from jalon.statemachine.engine import Engine

P = ParamSpec("P")
T = TypeVar("T")

PARKED: Final = 3
STOPPED: Final = 130


class _Context:
    """Paths are fixed on first use, since a resume then moves to its run's working directory."""

    def __init__(self) -> None:
        self._journal: Location | None = None
        self._flag = ""

    def choose(self, db: str | None) -> str | None:
        if db is not None:
            self._journal = locate(db)
            # For the commands that this one starts, which get only the journal's name.
            os.environ.update(self._journal.environment)
            self._flag = f" --db {shlex.quote(str(self._journal))}"
        return db

    @property
    def journal(self) -> Location:
        if home := os.environ.get("JALON_HOME"):
            os.environ["JALON_HOME"] = os.path.abspath(os.path.expanduser(home))
        self._journal = self._journal or locate()
        return self._journal

    def command(self, verb: str, run_id: str | None = None, rest: str = "") -> str:
        """A line that works as it is, pasted into a shell like this one."""
        return " ".join(filter(None, ("jalon", verb, run_id and shlex.quote(run_id), rest))) + self._flag

    def log_file(self, run_id: str) -> Path:
        return log_file(self.journal.path, run_id)


context: Final = _Context()

Db = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="FILE|URL",
        callback=context.choose,
        help="The journal: a file or a PostgreSQL URL. Default: $JALON_DB, else journal.db in $JALON_HOME (~/.jalon).",
    ),
]
Id = Annotated[str, typer.Argument(metavar="ID", help="A run's id, a unique piece of it, its name, or `last`.")]
OptionalId = Annotated[str | None, typer.Argument(metavar="ID", help="The run: an id, a name, or `last`.")]
Tag = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A tag, such as customer=c1. Repeatable.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@contextmanager
def as_command(db: str | None = None) -> Iterator[None]:
    """Set this process up for a command, or for one project's part of it. An error ends it with a message."""
    prepare_streams()
    try:
        context.choose(db)
        yield
    except JalonError as error:
        complain(str(error))
        sys.exit(exit_code_of(error))
    except InvalidFile as error:
        complain_of(error)
        sys.exit(2)


def with_engine(work: Callable[Concatenate[Engine, P], Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    async def main() -> T:
        async with Engine(context.journal) as engine:
            return await work(engine, *args, **kwargs)

    return run_loop(main())


def with_run(
    reference: str, work: Callable[Concatenate[Engine, str, P], Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    async def found(engine: Engine) -> T:
        return await work(engine, await engine.find(reference), *args, **kwargs)

    if not journal_exists(context.journal):
        raise UnknownRun(f"There is no run {reference!r}: the journal {context.journal} doesn't exist yet.")
    return with_engine(found)


def on_existing_journal(work: Callable[[Engine], Awaitable[T]]) -> T:
    """A mistyped path must not pass for an intact journal, or give an empty backup."""
    file = context.journal.path
    if not journal_exists(context.journal) or (file.exists() and not file.stat().st_size):
        raise InvalidInput(f"There is no journal at {context.journal}. Name one with --db or JALON_DB.")
    return with_engine(work)


def listing(work: Callable[[Engine], Awaitable[list[T]]]) -> list[T]:
    """Looking at a journal that isn't there doesn't create one."""
    return with_engine(work) if journal_exists(context.journal) else []


def exit_code_of(ending: Run[Any] | JalonError) -> int:
    if isinstance(ending, JalonError):
        return 2 if isinstance(ending, InvalidInput | InvalidJournal) else 1
    if ending.state == "error":
        return STOPPED if ending.reason in ("stopped", "cancelled") else 1
    if ending.state == "done":
        return 0
    return 1 if ending.counts and ending.counts["error"] else PARKED

"""The commands, put together."""

import gc
import sys
from typing import Annotated

import typer

from jalon.cli import (
    agents,
    answering,
    batches,
    keeping,
    migrating,
    programs,
    replaying,
    running,
    schedules,
    serving,
    steering,
    watching,
    working,
)
from jalon.cli.context import Db, exit_code_of
from jalon.cli.terminal import complain, prepare_streams
from jalon.journal.errors import JalonError
from jalon.specs.errors import InvalidFile

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for module in (
    running,
    batches,
    working,
    schedules,
    serving,
    watching,
    answering,
    steering,
    agents,
    programs,
    replaying,
    keeping,
    migrating,
):
    app.add_typer(module.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"jalon {metadata.version('jalon')}")
        raise typer.Exit


@app.callback()
def jalon(
    db: Db = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run workflows that survive a crash, follow them, and answer what they ask.

    ID is a run's id, a unique piece of it, its --name, or `last`.

    Exit codes: 0 done; 1 error or refusal; 2 bad usage or input; 3 parked; 130 stopped or cancelled.
    """
    gc.freeze()
    gc.enable()


def run() -> None:
    prepare_streams()
    try:
        app(prog_name="jalon")
    except JalonError as error:
        complain(str(error))
        sys.exit(exit_code_of(error))
    except InvalidFile as error:
        programs.complain_of(error)
        sys.exit(2)

"""`migrate`."""

from typing import Annotated

import typer

from jalon.cli.context import Db, Json, context
from jalon.cli.keeping import on_existing_journal
from jalon.cli.terminal import line, note, print_json, show
from jalon.statemachine.wording import count_of

commands = typer.Typer()


@commands.command()
def migrate(
    to: Annotated[str, typer.Option("--to", metavar="URL", help="A PostgreSQL database with no runs in it.")],
    as_json: Json = False,
    db: Db = None,
) -> None:
    """Copy the journal to PostgreSQL, where its runs go on. Stop whatever uses it first.

    Example: jalon migrate --to postgresql://jalon@db.example.org/jalon
    """
    copy = on_existing_journal(lambda engine: engine.migrate(to))
    if as_json:
        print_json(copy.to_json())
    else:
        show([line(copy.to)])
        note(f"Copied {count_of(copy.runs, 'run')}. Set JALON_DB to the new journal everywhere.")
        note(f"Never resume a run from {context.journal} again: its effects would happen twice.")

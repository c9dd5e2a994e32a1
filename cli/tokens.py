"""`token` and its verbs."""

from typing import Annotated, Any

import typer

from jalon.cli import display
from jalon.cli.context import Db, Json, context, listing, on_existing_journal, with_engine
from jalon.cli.terminal import note, print_json, show
from jalon.common.times import to_datetime
from jalon.common.wording import local_time
from jalon.journal.queries.tokens import Token
from jalon.statemachine.engine_access import tokens_of

commands = typer.Typer()
token = typer.Typer(
    no_args_is_help=True,
    help="Give each person a token for the dashboard.\n\nExample: jalon token add ada --role finance",
)
commands.add_typer(token, name="token")

Name = Annotated[str, typer.Argument(metavar="NAME", help="Whose it is. Answers are recorded under this name.")]


@token.command()
def add(
    name: Name,
    role: Annotated[
        list[str] | None, typer.Option("--role", metavar="ROLE", help="A role that its holder has. Repeatable.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="It sees everything, and can do nothing.")] = False,
    db: Db = None,
) -> None:
    """Make a token, and print it. Only its hash is stored.

    Example: jalon token add ada --role finance
    """
    print(with_engine(lambda engine: tokens_of(engine).add(name, role or (), is_read_only=read_only)))
    note(f"This is the token of {name.strip()} for {context.journal}. It won't be shown again.")


@token.command("list")
def list_tokens(as_json: Json = False, db: Db = None) -> None:
    """List who has a token.

    Example: jalon token list
    """
    found = listing(lambda engine: tokens_of(engine).list())
    if as_json:
        print_json(list(map(_as_json, found)))
    elif found:
        show(display.table(map(_as_row, found), ("NAME", "MAY", "ROLES", "MADE", "BY")))
    else:
        note("No tokens. Make one with: jalon token add NAME")


@token.command()
def remove(name: Name, db: Db = None) -> None:
    """Take a token away, at once. The answers that were given with it stand.

    Example: jalon token remove ada
    """
    on_existing_journal(lambda engine: tokens_of(engine).remove(name))
    note(f"Removed the token of {name.strip()}.")


def _as_json(of: Token) -> dict[str, Any]:
    made = {"createdAt": to_datetime(of.at).isoformat(timespec="seconds"), "createdBy": of.by}
    return {"name": of.name, "roles": list(of.roles), "readOnly": of.is_read_only} | made


def _as_row(of: Token) -> list[str]:
    return [of.name, "read" if of.is_read_only else "act", ", ".join(of.roles) or "-", local_time(of.at), of.by]

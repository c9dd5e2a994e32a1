"""`ui`."""

import os
import re
from typing import Annotated, Final

import typer

from jalon.cli import programs
from jalon.cli.context import Db, context
from jalon.common.wording import missing_extra
from jalon.statemachine.core.errors import InvalidInput

commands = typer.Typer()

TOKEN_VARIABLE: Final = "JALON_UI_TOKEN"


def _chosen_token() -> str | None:
    # Out of the environment, or a run started from here could approve its own requests.
    token = os.environ.pop(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise InvalidInput(f"{TOKEN_VARIABLE} goes in an HTTP header. Use only ASCII letters, digits and signs in it.")
    return token or None


@commands.command()
@programs.with_program_flags
def ui(
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any that is free.")] = 8765,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another name that it is reached by. Repeatable.")
    ] = None,
    serve: Annotated[
        list[str] | None, typer.Option(metavar="TARGET", help="What the API may start runs of. Repeatable.")
    ] = None,
    worker: Annotated[bool, typer.Option("--worker", help="Also run a worker.")] = False,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="For the agents and programs served.")] = None,
    db: Db = None,
    *,
    program: programs.ProgramFlags,
) -> None:
    """Serve the dashboard and the HTTP API. The token is $JALON_UI_TOKEN, else a random one in the printed link.

    Example: jalon ui --worker --serve flow.py:refund
    """
    try:
        from jalon.cli.web import offers, server
    except ModuleNotFoundError as error:
        raise InvalidInput(missing_extra("The dashboard", "ui", error)) from None
    token = _chosen_token()
    _ = context.journal
    served = offers.read_offers(serve or [], program, model)
    server.serve(host, port, served, token=token, allowed_hosts=allow_host or [], has_worker=worker)

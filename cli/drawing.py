"""`diagram`."""

from typing import Annotated

import typer

from jalon.cli import foreground
from jalon.cli.context import Db, with_run
from jalon.statemachine.audit.diagram import of_table
from jalon.statemachine.core.engine import loading
from jalon.statemachine.core.errors import InvalidInput, UnknownRun
from jalon.statemachine.core.operations.declared import Machine
from jalon.statemachine.engine import Engine

commands = typer.Typer()


@commands.command()
def diagram(
    target: Annotated[str, typer.Argument(metavar="TARGET|ID", help="A machine, as in flow.py:order, or a run.")],
    db: Db = None,
) -> None:
    """Print a Mermaid diagram of a machine's table, or of the way that a run took.

    Example: jalon diagram flow.py:order
    """
    could_be_code = ":" in target or target.endswith(".py")
    try:
        print(with_run(target, Engine.diagram))
    except UnknownRun:
        if not could_be_code:
            raise
        with foreground.stdout_kept_clean(True):
            workflow, _ = loading.resolve(target)
        if not isinstance(workflow, Machine):
            raise InvalidInput(
                f"{workflow.name} is not a jalon.Machine, so it has no table to draw. Run it, then: jalon diagram last"
            ) from None
        print(of_table(workflow.table))

"""`fork`."""

import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer
from rich.text import Text

from jalon.cli import display, foreground
from jalon.cli.context import Db, Id, Json, with_engine, with_run
from jalon.cli.foreground import Manner
from jalon.cli.replaying import load_code
from jalon.cli.running import NoWait, Quiet, resume_here
from jalon.cli.terminal import brief, line, print_json, show
from jalon.statemachine.audit.fork import Repeat
from jalon.statemachine.core.errors import Refused
from jalon.statemachine.engine import Engine

commands = typer.Typer()


@commands.command()
def fork(
    id: Id,
    at: Annotated[int, typer.Option(metavar="SEQ", help="The last entry to keep. See `jalon checkpoints`.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Go on, though the listed effects may repeat.")] = False,
    fork_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="The new run's id.")] = None,
    no_wait: NoWait = False,
    as_json: Json = False,
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Start a new run from a point in another, which is left as it is.

    Example: jalon fork last --at 12
    """
    run_id = with_run(id, Engine.inspect).id
    repeats = with_engine(lambda engine: engine.fork_effects(run_id, at=at))
    show(_repeat_lines(run_id, at, repeats), stderr=True)
    # Before anything is recorded: a fork that can't run would only be left lying about.
    with foreground.stdout_kept_clean(True):
        load_code(run_id)
    if not (yes or (sys.stdin.isatty() and sys.stderr.isatty() and typer.confirm("Fork it?", err=True))):
        if as_json:
            print_json({"id": None, "forkOf": run_id, "at": at, "effects": [each.to_json() for each in repeats]})
        raise Refused("Nothing was forked. To go on, give the same command with --yes.")
    forked = with_engine(lambda engine: engine.fork(run_id, at=at, fork_id=fork_id))
    resume_here(forked.id, Manner(not no_wait, as_json, quiet))


def _repeat_lines(run_id: str, at: int, repeats: Sequence[Repeat]) -> Iterator[Text]:
    if not repeats:
        yield line(f"Run {run_id} has started no effect after entry {at}.")
        return
    yield line((f"Run {run_id} started these effects after entry {at}. The fork may repeat them:", "bold"))
    yield from display.table(
        [
            [
                line(f"  {each.seq}"),
                line((each.path, "dim")),
                line(each.outcome),
                line(f"{each.step}({brief(each.input)})"),
            ]
            for each in repeats
        ]
    )

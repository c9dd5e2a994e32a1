"""`tell` and `side`."""

from typing import Annotated

import typer

from jalon.cli import answering, background, running
from jalon.cli.answering import By, Resume
from jalon.cli.context import Db, Id, Json, with_run
from jalon.cli.foreground import Manner
from jalon.cli.running import Detach, NoWait, Quiet
from jalon.statemachine.engine import Engine

commands = typer.Typer()


@commands.command()
def tell(
    id: Id,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="One that starts with /side or /btw is for `side`.")],
    by: By = None,
    resume: Resume = False,
    db: Db = None,
) -> None:
    """Say something to a run's agent, at its next turn, or answer its blocked goal.

    Example: jalon tell last "Leave the Rust code alone"
    """
    from jalon.statemachine.agents.steering import is_aside

    if is_aside(text):
        side(id, text)

    async def send(engine: Engine, run_id: str) -> list[str]:
        question = await engine.tell(run_id, text, by=by)
        return [f"the agent, in answer to {question}," if question else "the agent"]

    answering.give_and_go_on(id, send, "Told", resume=resume)


@commands.command()
def side(
    id: Id,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="What to look into.")],
    detach: Detach = False,
    no_wait: NoWait = False,
    as_json: Json = False,
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Start a read-only run beside an agent's. It sees that run's work, and leaves it undisturbed.

    Example: jalon side last "Does this upgrade affect macOS users?"
    """

    async def record(engine: Engine, run_id: str) -> str:
        return (await engine.side(run_id, text, queue=True)).id

    side_id = with_run(id, record)
    if detach:
        background.detach_recorded(side_id, no_wait=no_wait, as_json=as_json)
    running.resume_here(side_id, Manner(not no_wait, as_json, quiet), lift=False)

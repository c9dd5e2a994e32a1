"""The commands that tell a run something: answers, signals, stops and cancellations."""

import re
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any

import typer

from jalon.cli import display, foreground, inputs, running
from jalon.cli.context import Db, Id, context, with_engine, with_run
from jalon.cli.foreground import Manner
from jalon.cli.terminal import note, show
from jalon.statemachine.core.answers import TypedText
from jalon.statemachine.core.errors import InvalidInput, RunOwned
from jalon.statemachine.core.runs import Run, history_of
from jalon.statemachine.engine import Engine

commands = typer.Typer()

Requests = Annotated[list[str], typer.Argument(metavar="rN...", help="Requests and ranges, as in r1 r4-r9.")]
By = Annotated[str | None, typer.Option("--as", metavar="NAME", help="Who answers. Your account is recorded too.")]
Comment = Annotated[str | None, typer.Option(metavar="TEXT", help="Recorded with the answer.")]
Resume = Annotated[
    bool, typer.Option("--resume", help="If no process is running the run, resume it here until it ends or parks.")
]
# So that a reply may be a negative number or a list. With `-h`, any such text with an h in it would print the help.
_DASHES_ARE_TEXT = {"ignore_unknown_options": True, "help_option_names": ["--help"]}


def _tell(reference: str, give: Callable[[Engine, str], Awaitable[list[str]]], done: str, *, resume: bool) -> None:
    async def work(engine: Engine, run_id: str) -> tuple[list[str], Run[Any]]:
        return await give(engine, run_id), await engine.inspect(run_id)

    changed, run = with_run(reference, work)
    note(f"{done} {', '.join(changed)} of {run.id}." if changed else "That answer was already given. Nothing changed.")
    if run.is_owned:
        note("The process that is running it will carry on.")
    elif resume:
        # An answer given again changes nothing, so it must not retry what has failed since.
        try:
            running.resume_here(run.id, Manner(stays=False), lift=bool(changed))
        except RunOwned:
            note("Another process has just resumed it, and will carry on.")
    elif not history_of(run).is_final:
        note(f"No process is running it. Go on with: {context.command('resume', run.id)}")


@commands.command()
def approve(
    id: Id,
    requests: Requests,
    deny: Annotated[bool, typer.Option("--deny", help="Refuse them instead.")] = False,
    comment: Comment = None,
    by: By = None,
    resume: Resume = False,
    db: Db = None,
) -> None:
    """Approve or deny requests.

    Example: jalon approve last r1 r4-r9 --comment "checked with finance"
    """
    _tell(
        id,
        lambda engine, run_id: engine.approve(run_id, *requests, deny=deny, comment=comment, by=by),
        "Denied" if deny else "Approved",
        resume=resume,
    )


@commands.command(context_settings=_DASHES_ARE_TEXT)
def reply(
    id: Id,
    request: Annotated[str, typer.Argument(metavar="rN", help="The question.")],
    text: Annotated[str, typer.Argument(metavar="TEXT", help="Text, or JSON if the question wants another type.")],
    by: By = None,
    resume: Resume = False,
    db: Db = None,
) -> None:
    """Answer a question.

    Example: jalon reply last r2 "Ship it on Monday"
    """
    if re.fullmatch(r"--?[a-z][\w=-]*", text) and "--" not in sys.argv:
        raise InvalidInput(f"`reply` has no option {text}. If that is your answer, put -- before it.")
    _tell(id, lambda engine, run_id: engine.reply(run_id, request, TypedText(text), by=by), "Answered", resume=resume)


@commands.command()
def resolve(
    id: Id,
    requests: Requests,
    applied: Annotated[
        str | None, typer.Option(metavar="JSON", help="It took effect, and this is its result (null for none).")
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="It did not take effect: run it again.")] = False,
    fail: Annotated[bool, typer.Option("--fail", help="Count it as failed.")] = False,
    comment: Comment = None,
    by: By = None,
    resume: Resume = False,
    db: Db = None,
) -> None:
    """Settle a doubt: say whether a step that was cut short took effect.

    Example: jalon resolve last r3 --applied '{"receipt": "A17"}'
    """
    if (applied is not None) + retry + fail != 1:
        raise InvalidInput("Give exactly one of --applied JSON, --retry and --fail.")
    way: dict[str, Any] = {"retry": retry, "fail": fail}
    if applied is not None:
        way = {"applied": inputs.read_json(applied, "--applied")}
    _tell(
        id,
        lambda engine, run_id: engine.resolve(run_id, *requests, comment=comment, by=by, **way),
        "Resolved",
        resume=resume,
    )


@commands.command(context_settings=_DASHES_ARE_TEXT)
def signal(
    id: Id,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The signal that the workflow waits for.")],
    value: Annotated[str, typer.Argument(metavar="[JSON]", help="Its value.")] = "null",
    resume: Resume = False,
    db: Db = None,
) -> None:
    """Send an event to a run. It is kept until the run waits for it.

    Example: jalon signal last paid '{"amount": 120}'
    """
    data = inputs.read_json(value, "The signal's value")

    async def send(engine: Engine, run_id: str) -> list[str]:
        await engine.signal(run_id, name, data)
        return [name]

    _tell(id, send, "Sent the signal", resume=resume)


def _show_ending(run: Run[Any], still_going: str) -> None:
    show([display.headline(run), *display.failure(run), *display.waits(run, most=20)], stderr=True)
    if run.is_owned and run.state != "error":
        note(still_going)
    show(display.next_step(run), stderr=True)


@commands.command()
def stop(id: Id, db: Db = None) -> None:
    """Halt a run until it is resumed. Steps with effects get 3 s to end; a second stop doesn't wait.

    Example: jalon stop last
    """
    _show_ending(with_run(id, Engine.stop), "The stop is recorded, and its process has yet to act on it.")


@commands.command()
def cancel(
    id: Id,
    clean_up: Annotated[bool, typer.Option(help="Run its clean-up steps, here if no process is running it.")] = True,
    db: Db = None,
) -> None:
    """End a run for good. jalon.Cancelled is raised in it once, so that it can clean up.

    Example: jalon cancel last
    """
    run = with_run(id, Engine.inspect)
    history = history_of(run)
    if clean_up and run.state != "pending" and not (run.is_owned or history.root.has_outcome or history.is_final):
        foreground.enter_folder(run.id, history.created.cwd)
        # If its code can't be loaded, the engine says so, with what to do instead.
        with suppress(InvalidInput):
            running.prepare_to_run(run)
    run = with_engine(lambda engine: engine.cancel(run.id, clean_up=clean_up))
    _show_ending(run, "The cancellation is recorded, and its process is cleaning up.")

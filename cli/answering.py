"""The commands that tell a run something: answers, signals, stops, cancellations, and messages to its agent."""

import re
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any, NoReturn

import msgspec
import typer

from jalon.cli import display, foreground, inputs, recovering, running
from jalon.cli.context import Db, Id, Json, OptionalId, context, with_engine, with_run
from jalon.cli.foreground import Manner
from jalon.cli.running import Detach, NoWait, Quiet
from jalon.cli.terminal import note, show, warning_lines
from jalon.journal.format.entries import Verdict
from jalon.journal.journal import journal_exists
from jalon.statemachine.core.engine.inbox import KIND_OF, TypedText
from jalon.statemachine.core.errors import InvalidInput, RunOwned, UnknownRun
from jalon.statemachine.core.views.run import Request, Run, history_of
from jalon.statemachine.engine import Engine
from jalon.statemachine.engine_access import list_obstacles

commands = typer.Typer()

Requests = Annotated[list[str] | None, typer.Argument(metavar="rN", help="Requests and ranges, as in r1 r4-r9.")]
From = Annotated[
    str | None,
    typer.Option("--from", metavar="FILE", help="In place of ID and rN: a list saved from `requests --json`."),
]
By = Annotated[str | None, typer.Option("--as", metavar="NAME", help="Who answers. Your account is recorded too.")]
Comment = Annotated[str | None, typer.Option(metavar="TEXT", help="Recorded with the answer.")]
Resume = Annotated[
    bool, typer.Option("--resume", help="If no process is running the run, resume it here until it ends or parks.")
]
# So that a reply may be a negative number or a list. With `-h`, any such text with an h in it would print the help.
_DASHES_ARE_TEXT = {"ignore_unknown_options": True, "help_option_names": ["--help"]}


def _addressed(id: str | None, requests: list[str] | None, listed: str | None) -> tuple[str, list[str]]:
    if id is None or not requests or listed is not None:
        raise InvalidInput(
            "Name a run and its requests, as in `last r1 r4-r9`, or else give --from FILE. "
            "List the open ones with: jalon requests"
        )
    return id, requests


def _send(
    reference: str,
    give: Callable[[Engine, str], Awaitable[list[str]]],
    done: str,
    *,
    resume: bool,
    repeat: str = "That answer was already given.",
) -> None:
    """Record what `give` sends to a run, then resume the run here or say how it will go on."""

    async def work(engine: Engine, run_id: str) -> tuple[list[str], Run[Any], list[str], list[str]]:
        changed = await give(engine, run_id)
        obstacles = [] if resume else await list_obstacles(engine, run_id, changed)
        return changed, await engine.inspect(run_id), await engine.resumable([run_id]), obstacles

    changed, run, ready, obstacles = with_run(reference, work)
    note(f"{done} {', '.join(changed)} of {run.id}." if changed else f"{repeat} Nothing changed.")
    show(warning_lines(obstacles), stderr=True)
    if run.is_owned:
        note("The process that is running it will carry on.")
    elif history_of(run).served and run.state != "error":
        show(display.next_step(run), stderr=True)
    elif resume:
        # An answer given again changes nothing, so it must not retry what has failed since.
        try:
            running.resume_here(run.id, Manner(stays=False), lift=bool(changed))
        except RunOwned:
            note("Another process has just resumed it, and will carry on.")
    elif display.is_cancelling(run):
        show(display.next_step(run), stderr=True)
    elif history_of(run).created.batch and not ready:
        note("It goes on with its batch: at once if a pass is running, or else at the next.")
    elif not history_of(run).is_final:
        note(f"No process is running it. Go on with: {context.command('resume', run.id)}")


def _read_saved_requests(file: str) -> list[Request]:
    try:
        return msgspec.json.decode(inputs.read_json(f"@{file}", "--from"), type=list[Request])
    except msgspec.ValidationError as error:
        raise InvalidInput(
            f"{file} is not a list of requests: {error}. Save one from `jalon requests --json`."
        ) from None


def _answer_saved(file: str, verdict: Verdict, value: object, done: str, *, resume: bool, **signed: Any) -> NoReturn:
    """Give one answer to each request of the fitting kind in a list that was saved from `requests --json`."""
    listed = _read_saved_requests(file)
    requests = [request for request in listed if request.kind == KIND_OF[verdict]]
    if requests and not journal_exists(context.journal):
        raise UnknownRun(f"The journal {context.journal} doesn't exist. Name the one that {file} came from with --db.")

    async def work(engine: Engine) -> tuple[dict[str, list[str]], list[str]]:
        answered = await engine.answer_all(requests, verdict, value, **signed)
        return answered, await engine.resumable(list(answered))

    answered, ready = with_engine(work) if requests else ({}, [])
    new = sum(map(len, answered.values()))
    note(f"{done} {new:,}" + (f"; {len(requests) - new:,} had that answer already." if new < len(requests) else "."))
    if others := len(listed) - len(requests):
        note(f"{others:,} of another kind were left open.")
    if ready and resume:
        recovering.resume_all(ready, Manner(stays=False))
    if ready:
        note(f"With no worker, go on with: {context.command('resume', '--all', '--no-wait')}")
    elif new:
        note("They go on if a process is running them. If they were stopped, resume them, or run the batch again.")
    raise typer.Exit


@commands.command()
def approve(
    id: OptionalId = None,
    requests: Requests = None,
    listed: From = None,
    deny: Annotated[bool, typer.Option("--deny", help="Refuse them instead.")] = False,
    comment: Comment = None,
    by: By = None,
    role: Annotated[
        list[str] | None, typer.Option("--role", metavar="ROLE", help="A role that you claim. Repeatable.")
    ] = None,
    resume: Resume = False,
    db: Db = None,
) -> None:
    """Approve or deny requests.

    Example: jalon approve last r1 r4-r9 --comment "checked with finance"
    """
    done = "Denied" if deny else "Approved"
    signed: dict[str, Any] = {"comment": comment, "by": by, "roles": role or ()}
    if listed is not None and id is None:
        _answer_saved(listed, "denied" if deny else "approved", None, done, resume=resume, **signed)
    run, named = _addressed(id, requests, listed)
    _send(run, lambda engine, id: engine.approve(id, *named, deny=deny, **signed), done, resume=resume)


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
    _send(id, lambda engine, run_id: engine.reply(run_id, request, TypedText(text), by=by), "Answered", resume=resume)


@commands.command()
def resolve(
    id: OptionalId = None,
    requests: Requests = None,
    listed: From = None,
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
    if listed is not None and id is None:
        verdict: Verdict = "retry" if retry else "fail" if fail else "applied"
        _answer_saved(listed, verdict, way.get("applied"), "Resolved", comment=comment, by=by, resume=resume)
    run, named = _addressed(id, requests, listed)
    _send(run, lambda engine, id: engine.resolve(id, *named, comment=comment, by=by, **way), "Resolved", resume=resume)


@commands.command(context_settings=_DASHES_ARE_TEXT)
def signal(
    id: Id,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The signal that the workflow waits for.")],
    value: Annotated[str, typer.Argument(metavar="JSON", help="Its value.")] = "null",
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="Drop it if the run has had a signal with this key.")
    ] = None,
    resume: Resume = False,
    db: Db = None,
) -> None:
    """Send an event to a run. It is kept until the run waits for it.

    Example: jalon signal last paid '{"amount": 120}'
    """
    data = inputs.read_json(value, "The signal's value")

    async def give(engine: Engine, run_id: str) -> list[str]:
        return [name] if await engine.signal(run_id, name, data, key=key) else []

    _send(id, give, "Sent the signal", resume=resume, repeat="The run has already had a signal with that key.")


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
    by: Annotated[str | None, typer.Option("--as", metavar="NAME", help="Who cancels. Default: your account.")] = None,
    db: Db = None,
) -> None:
    """End a run for good. jalon.Cancelled is raised in it once, so that it can clean up.

    Example: jalon cancel last
    """
    run = with_run(id, Engine.inspect)
    history = history_of(run)
    if clean_up and run.state != "pending" and not (run.is_owned or history.root.has_outcome or history.is_final):
        foreground.enter_folder_of(run)
        # If its code can't be loaded, the engine says so, with what to do instead.
        with suppress(InvalidInput):
            running.prepare_to_run(run)
    run = with_engine(Engine.cancel, run.id, clean_up=clean_up, by=by)
    _show_ending(run, "The cancellation is recorded, and its process is cleaning up.")


@commands.command()
def tell(
    id: Id,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="One that starts with /side or /btw is for `side`.")],
    by: By = None,
    resume: Resume = False,
    detach: Detach = False,
    no_wait: NoWait = False,
    as_json: Json = False,
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Say something to a run's agent, at its next turn, or answer its blocked goal.

    If the run is done, a new one continues its conversation here. --detach, --no-wait, --json and --quiet are for that.

    Example: jalon tell last "Leave the Rust code alone"
    """
    from jalon.statemachine.agents.steering import is_aside

    if is_aside(text):
        side(id, text, detach, no_wait, as_json, quiet)
    run_id = with_run(id, Engine.find)
    answered = with_engine(Engine.tell, run_id, text, by=by)
    if answered and not re.fullmatch(r"r\d+", answered):
        running.start_recorded(answered, Manner(not no_wait, as_json, quiet), detach=detach)

    async def told(engine: Engine, run_id: str) -> list[str]:
        return [f"the agent, in answer to {answered}," if answered else "the agent"]

    _send(run_id, told, "Told", resume=resume)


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
    side_id = with_run(id, Engine.side, text, queue=True).id
    running.start_recorded(side_id, Manner(not no_wait, as_json, quiet), detach=detach)

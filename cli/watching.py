"""The commands that only read: `workflows`, `workflow`, `logs`, `result`, `requests` and `limiters`."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated, Any, Final

import typer
from rich.live import Live
from rich.text import Text

from jalon.cli import display, inputs
from jalon.cli.context import Db, Id, Json, Tag, context, listing, with_run
from jalon.cli.terminal import as_text, console, line, note, print_json, print_result, show
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.core.views.events import Event
from jalon.statemachine.core.views.run import Request, Run
from jalon.statemachine.engine import Engine
from jalon.statemachine.notifications.requests import request_json

commands = typer.Typer()

_MOST_RUNS: Final = 200
_WATCH_SECONDS: Final = 0.5
_RESULT_CHARACTERS: Final = 2000


@commands.command()
def workflows(
    all: Annotated[bool, typer.Option("--all", help="Those that are over too.")] = False,
    tag: Tag = None,
    as_json: Json = False,
    db: Db = None,
) -> None:
    """List the runs that are not over, newest first. With --tag, list all that have that tag.

    Example: jalon workflows --all
    """
    tags = inputs.read_tags(tag)
    runs = listing(
        lambda engine: engine.runs(all=all or bool(tags), tags=tags, limit=None if as_json else _MOST_RUNS + 1)
    )
    if as_json:
        print_json([run.to_json() for run in runs])
    elif runs:
        show(display.run_table(runs[:_MOST_RUNS]))
        if len(runs) > _MOST_RUNS:
            note(f"These are the newest {_MOST_RUNS}. --json lists them all.")
    elif tags:
        note("No run has that tag." if len(tags) == 1 else "No run has all those tags.")
    else:
        note("No runs yet. Start one with: jalon run flow.py:name" if all else "No run is under way. Try --all.")


def _page(run: Run[Any]) -> Iterator[Text]:
    yield display.headline(run)
    yield from display.details(display.facts(run))
    yield line("")
    yield from display.tree(run, most=50)
    rest = display.outcome(run, most=100)
    if run.state == "done" or "result" in run.root.about:
        text = as_text(run.to_json()["result"])
        cut = text if len(text) <= _RESULT_CHARACTERS else f"{text[:_RESULT_CHARACTERS]}… (`jalon result` has it all)"
        rest += [line(("Result:", "bold")), *display.quoted(cut, "  ")]
    yield from [line(""), *rest] if rest else []


@commands.command()
def workflow(
    id: Id,
    watch: Annotated[bool, typer.Option("--watch", help="Show it again as it changes, until it ends.")] = False,
    as_json: Json = False,
    db: Db = None,
) -> None:
    """Show where a run stands: its machines, its open requests, and how to answer them.

    Example: jalon workflow last --watch
    """

    async def work(engine: Engine, run_id: str) -> None:
        output, seen = console(stderr=False), None
        with ExitStack() as stack:
            is_live = watch and output.is_terminal and not as_json
            live = stack.enter_context(Live(console=output, auto_refresh=False)) if is_live else None
            while True:
                run = await engine.inspect(run_id)
                if live:
                    live.update(Text("\n").join(_page(run)), refresh=True)
                elif (run.head, run.label) != seen:
                    print_json(run.to_json()) if as_json else show(_page(run))
                seen = (run.head, run.label)
                if not watch or run.state in ("done", "error"):
                    return
                await asyncio.sleep(_WATCH_SECONDS)

    with_run(id, work)


@commands.command()
def logs(
    id: Id,
    agent: Annotated[
        str | None, typer.Argument(metavar="AGENT", help="Only the machines with this name, or under this path.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    db: Db = None,
) -> None:
    """Print what happened in a run, entry by entry.

    Entries that only keep an embed's calls in order are left out, except with --json.

    Example: jalon logs last -f
    """

    def put(events: list[Event]) -> None:
        for event in events if as_json else ():
            print_json(event.to_json())
        show(display.event_line(event, whole=True) for event in events if not (as_json or event.is_bookkeeping))

    async def work(engine: Engine, run_id: str) -> None:
        feed = engine.logs(run_id, agent)
        put(events := await feed)
        if follow:
            async for event in feed:
                put([event])
        elif not events:
            run = await engine.inspect(run_id)
            names = list(dict.fromkeys(machine.name for machine in (run.root, *run.agents)))
            if agent not in names:
                raise InvalidInput(f"Run {run_id} has no machine {agent!r}. It has: {', '.join(names[:30]) or 'none'}.")

    with_run(id, work)


@commands.command()
def result(id: Id, as_json: Json = False, db: Db = None) -> None:
    """Print a finished run's result: text bare, anything else as JSON.

    Example: jalon result last
    """
    run = with_run(id, Engine.inspect)
    if run.state != "done" and "result" in run.root.about:
        print_result(run.root.about["result"], as_json=as_json)
        raise Refused(f"That result of run {run.id} failed its verification.")
    if run.state != "done":
        raise Refused(f"Run {run.id} has no result, since it is {run.label}" + (f": {run.error}" if run.error else "."))
    print_result(run.to_json()["result"], as_json=as_json)


@commands.command()
def requests(
    id: Annotated[str | None, typer.Argument(metavar="ID", help="Only this run's.")] = None,
    as_json: Json = False,
    db: Db = None,
) -> None:
    """List every open request, with the command that answers it.

    Example: jalon requests --json
    """
    found: list[Request] = listing(Engine.requests) if id is None else with_run(id, Engine.requests)
    if as_json:
        print_json([request_json(request, context.command) for request in found])
    elif found:
        show(text for request in found for text in display.request_lines(request))
    else:
        note("No request is open.")


@commands.command()
def limiters(as_json: Json = False, db: Db = None) -> None:
    """Show each limiter's settings, its permits in use and its waiters.

    Example: jalon limiters --json
    """
    found = listing(Engine.limiters)
    if as_json:
        print_json([limiter.to_json() for limiter in found])
    elif found:
        show(display.limiter_table(found))
    else:
        note("No limiter has been used on this journal.")

"""`schedule` and its verbs."""

import json
from collections.abc import Awaitable, Callable, Iterator
from datetime import datetime
from typing import Annotated, Any, Final, TypeVar

import typer
from rich.text import Text

from jalon.cli import calls, display, foreground, programs, running
from jalon.cli.context import Db, Json, context, listing, with_engine
from jalon.cli.schedule_terms import Name, Terms, Zone, changed_call, new_call, with_terms, without
from jalon.cli.terminal import as_text, line, note, print_json, show
from jalon.common.wording import duration, local_time, wall_time
from jalon.journal.journal import journal_exists
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.engine import Engine

T = TypeVar("T")
Shown = dict[str, Any]

commands = typer.Typer()
schedule = typer.Typer(
    no_args_is_help=True,
    help="Have `jalon worker` start runs at set times.\n\nExample: jalon schedule add nightly flow.py:sweep --every 1d",
)
commands.add_typer(schedule, name="schedule")

_SAY_WHEN: Final = "Say when it runs, with --cron '30 9 * * MON-FRI', --every 5m or --at 2030-06-01T09:00."
_STYLES: Final = {"active": "green", "paused": "yellow", "completed": "dim", "removed": "dim", "error": "red"}


@schedule.command()
@with_terms
def add(terms: Terms, as_json: Json = False, db: Db = None) -> None:
    """Make a schedule. Its runs work in this directory. Given no time, a .tb file's triggers each make one.

    Example: jalon schedule add report flow.py:report --cron '30 9 * * MON-FRI' --tz Europe/Paris
    """
    _ = context.journal
    name, target, shell, flags, when, bounds = terms
    if when is None and target and shell is None and programs.split(target):
        _add_triggers(name, target, flags, bounds, as_json)
    elif when is None:
        raise InvalidInput(_SAY_WHEN)
    else:
        with foreground.stdout_kept_clean(as_json):
            call = new_call(target, shell, flags)
        _report(with_engine(lambda engine: engine.schedules.add(name, call, when, **bounds)), as_json)
        calls.tell_of_the_gate(call, is_scheduled=True)
    note("It fires while `jalon worker` is running.")


@schedule.command()
@with_terms
def update(
    terms: Terms,
    unset: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Take away an option or a limit, such as goal or max_steps. Repeatable."),
    ] = None,
    as_json: Json = False,
    db: Db = None,
) -> None:
    """Change what is given. A pause stays, and so does the next time unless the timing differs.

    Example: jalon schedule update report --cron '0 8 * * MON-FRI' --unset max_steps
    """
    name, target, shell, flags, when, _ = terms
    was, call = _with_schedules(name, lambda engine: engine.schedules.show(name)), None
    bounds, dropped = without(unset or [], terms, was)
    if dropped or (target, shell, flags) != (None, None, calls.Flags()):
        with foreground.stdout_kept_clean(as_json):
            call = changed_call(was, terms, dropped)
    elif all(value is None for value in (when, unset, *terms.bounds.values())):
        raise InvalidInput(f"Say what to change, as in: jalon schedule update {name} --every 10m")
    _report(with_engine(lambda engine: engine.schedules.update(name, call, when, **bounds)), as_json)
    if call:
        calls.tell_of_the_gate(call, is_scheduled=True)


def _add_triggers(name: str, target: str, flags: calls.Flags, bounds: Shown, as_json: bool) -> None:
    from jalon.statemachine.strategies.triggers import schedule_triggers

    loaded, entry = calls.program_for(target, flags)
    if entry or flags.input is not None:
        raise InvalidInput(f"A trigger names its own strategy and arguments. To choose them yourself: {_SAY_WHEN}")
    added = with_engine(lambda engine: schedule_triggers(engine.schedules, name, loaded, **bounds))
    if as_json:
        print_json(added[0] if len(added) == 1 else added)
    for shown in () if as_json else added:
        _report(shown, as_json)


def _with_schedules(name: str, work: Callable[[Engine], Awaitable[T]]) -> T:
    if not journal_exists(context.journal):
        raise InvalidInput(f"There is no schedule {name!r:.80}. Make one with: jalon schedule add")
    return with_engine(work)


@schedule.command("list")
def list_schedules(as_json: Json = False, db: Db = None) -> None:
    """List the schedules.

    Example: jalon schedule list
    """
    found = listing(lambda engine: engine.schedules.list())
    if as_json:
        print_json(found)
    elif found:
        show(display.table(map(_schedule_row, found), ("NAME", "STATUS", "WHEN", "NEXT", "LAST RUN", "WHAT")))
    else:
        note("No schedules. Make one with: jalon schedule add NAME TARGET --every 5m")


@schedule.command("show")
def show_schedule(name: Name, as_json: Json = False, db: Db = None) -> None:
    """Show all of a schedule, and its last run's result.

    Example: jalon schedule show report
    """
    shown = _with_schedules(name, lambda engine: engine.schedules.show(name))
    print_json(shown) if as_json else show(_page(shown))


@schedule.command()
def pause(name: Name, as_json: Json = False, db: Db = None) -> None:
    """Start no more of its runs. One that has started goes on.

    Example: jalon schedule pause report
    """
    _report(_with_schedules(name, lambda engine: engine.schedules.pause(name)), as_json)


@schedule.command()
def resume(name: Name, as_json: Json = False, db: Db = None) -> None:
    """Go on from now, after a pause.

    Example: jalon schedule resume report
    """
    _report(_with_schedules(name, lambda engine: engine.schedules.resume(name)), as_json)


@schedule.command()
def remove(name: Name, as_json: Json = False, db: Db = None) -> None:
    """End a schedule. Its runs stay, and one that has started goes on.

    Example: jalon schedule remove report
    """
    _report(_with_schedules(name, lambda engine: engine.schedules.remove(name)), as_json)


@schedule.command()
def run(
    name: Name,
    detach: running.Detach = False,
    no_wait: running.NoWait = False,
    as_json: Json = False,
    quiet: running.Quiet = False,
    db: Db = None,
) -> None:
    """Start one of its runs now, here, even if it is paused.

    Example: jalon schedule run report
    """
    run_id = _with_schedules(name, lambda engine: engine.schedules.run(name))
    running.start_recorded(run_id, foreground.Manner(not no_wait, as_json, quiet), detach=detach)


@schedule.command()
def runs(
    name: Name,
    count: Annotated[int, typer.Option("-n", metavar="N", help="How many.")] = 20,
    as_json: Json = False,
    db: Db = None,
) -> None:
    """List a schedule's latest runs, even once it is removed.

    Example: jalon schedule runs report -n 5
    """
    found = _with_schedules(name, lambda engine: engine.schedules.runs(name, limit=count))
    if as_json:
        print_json(found)
    elif found:
        show(display.table(map(_run_row, found), ("ID", "STARTED", "STATE", "OUTCOME")))
    else:
        note(f"{name} has no runs. Schedules fire while `jalon worker` is running.")


@schedule.command("next")
def next_times(
    expression: Annotated[str, typer.Argument(metavar="EXPR", help="A cron expression, or `every 5m`.")],
    tz: Zone = None,
    after: Annotated[str | None, typer.Option(metavar="TIME", help="In ISO 8601. Default: now.")] = None,
    count: Annotated[int, typer.Option("-n", metavar="N", help="How many.")] = 5,
) -> None:
    """Print the coming times of an expression, in ISO 8601.

    Example: jalon schedule next '30 2 * * *' --tz America/New_York -n 3
    """
    from jalon.statemachine.schedules.service import Schedules

    times = Schedules.next(expression, tz=tz, after=after, count=count)
    show(map(line, times)) if times else note("It names no later time.")


def _report(shown: Shown, as_json: bool) -> None:
    coming = f", next {_next(shown, f'at {at}')}" if (at := shown["nextAt"]) else ""
    summary = line((shown["name"], "bold"), " is ") + _status(shown) + line(f": {_timing(shown)}{coming}")
    print_json(shown) if as_json else show([summary])


def _page(shown: Shown) -> Iterator[Text]:
    last, timeout = shown["lastRun"] or {}, shown["timeoutSeconds"]
    yield line("Schedule ", (shown["name"], "bold"), ": ") + _status(shown)
    facts = {
        "When": _timing(shown),
        "Next": shown["nextAt"] and _next(shown, shown["nextAt"]),
        "Target": shown["target"],
        "Input": json.dumps(shown["input"], ensure_ascii=False),
        "Folder": shown["cwd"],
        "Time-out": timeout and duration(timeout),
        "Limits": ", ".join(f"{name}={value}" for name, value in shown["limits"].items()),
        "Most a day": shown["maxRunsPerDay"],
        "Made by": shown["madeBy"],
        "Runs": f"{shown['runs']:,}",
        "Last run": last and f"{last['id']}, {last['label']}",
        "Error": shown["error"] and f"{shown['error']}. Go on with: jalon schedule resume {shown['name']}",
    }
    yield from display.details(facts)
    if (outcome := last.get("error") or last.get("result")) is not None:
        yield from display.quoted(as_text(outcome), "  ")
    for title, text in shown["notes"].items():
        yield line(("  Note ", "dim"), title)
        yield from display.quoted(text, "  ")


def _next(shown: Shown, time: str) -> str:
    held = shown.get("held")
    return time if not held else f"{time} ({held['why']})" if held["isTimeKnown"] else str(held["why"])


def _status(shown: Shown) -> Text:
    return line((shown["status"], _STYLES[shown["status"]]))


def _timing(shown: Shown) -> str:
    return str(shown["when"] if shown["everySeconds"] else f"{shown['when']} ({shown['tz']})")


def _schedule_row(shown: Shown) -> list[display.Cell]:
    last = (shown["lastRun"] or {}).get("label", "-")
    what = f"{shown['workflow']}: {shown['preview']}".removesuffix(": {}")
    at = shown["nextAt"] and datetime.fromisoformat(shown["nextAt"])
    coming = _next(shown, f"{at:%a} {wall_time(at)} {shown['tz']}") if at else "-"
    return [shown["name"], _status(shown), _timing(shown), coming, last, what[:60]]


def _run_row(run: Shown) -> list[display.Cell]:
    outcome = run["error"] or run["preview"] or ""
    return [run["id"], _local(run["createdAt"]), (run["label"], display.STYLES[run["state"]]), outcome[:80]]


def _local(time: str | None) -> str:
    return "-" if time is None else local_time(datetime.fromisoformat(time))

"""The commands that go back over a run: `checkpoints` and `replay`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Final

import typer
from rich.text import Text

from jalon.cli import display, foreground
from jalon.cli.context import Db, Id, Json, as_command, context, listing, with_engine, with_run
from jalon.cli.terminal import as_text, brief, line, note, print_json, show
from jalon.common.wording import local_time
from jalon.journal.errors import JalonError
from jalon.statemachine.audit.places import Moment
from jalon.statemachine.core.engine import loading
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.views.run import history_of
from jalon.statemachine.engine import Engine, list_unfinished
from jalon.statemachine.workers import pool

commands = typer.Typer()

_MAX_STEPS: Final = 20
Report = dict[str, Any]


@commands.command()
def checkpoints(
    id: Id,
    all: Annotated[bool, typer.Option("--all", help="Every entry.")] = False,
    as_json: Json = False,
    db: Db = None,
) -> None:
    """List the places in a run to look at with `replay --until`, or to `fork` from.

    Example: jalon checkpoints last
    """
    places = with_run(id, lambda engine, run_id: engine.checkpoints(run_id, all=all))
    if as_json:
        print_json([place.to_json() for place in places])
        return
    rows = []
    for place in places:
        cells = (str(place.seq), local_time(place.at), place.path, "no" if place.obstacle else "yes")
        rows.append([*map(line, cells), line(place.text)])
    show(display.table(rows, ("SEQ", "TIME", "PATH", "FORK", "WHAT")))


@commands.command()
def replay(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The run: an id, a name, or `last`.")] = None,
    all: Annotated[bool, typer.Option("--all", help="Every run that a resume could go on with.")] = False,
    until: Annotated[
        int | None, typer.Option(metavar="SEQ", help="Show the run as it stood at this entry. Runs no code.")
    ] = None,
    as_resume: Annotated[
        bool, typer.Option("--as-resume", help="Skip finished children and past states, as a resume does.")
    ] = False,
    as_json: Json = False,
    db: Db = None,
) -> None:
    """Run today's code against a run's journal, with no effect and no write. Exits 1 if they differ.

    Example: jalon replay last
    """
    # The journal is found first, since a replay moves to its run's folder.
    _ = context.journal
    if all == (id is not None):
        raise InvalidInput("Name one run, as in `jalon replay last`, or give --all.")
    if until is not None:
        if id is None or as_resume:
            raise InvalidInput("--until shows one run and runs no code, so it goes with neither --all nor --as-resume.")
        moment = with_run(id, lambda engine, run_id: engine.inspect_at(run_id, until))
        print_json(moment.to_json()) if as_json else show(_moment_lines(moment))
        return
    if id is not None:
        reports = [_replay_here(with_run(id, Engine.inspect).id, as_resume)]
    else:
        reports = listing(lambda engine: _replay_unfinished(engine, as_resume))
    if as_json:
        print_json(reports if all else reports[0])
    elif reports:
        show(text for report in reports for text in _report_lines(report))
    else:
        note("No run is unfinished.")
    raise typer.Exit(int(any(report["verdict"] != "identical" for report in reports)))


def load_code(run_id: str) -> None:
    created = history_of(with_engine(lambda engine: engine.inspect(run_id))).created
    # Only steps need the folder itself, and the runs of a folder that is gone can still be audited.
    with suppress(InvalidInput):
        foreground.enter_folder(run_id, created.cwd)
    loading.load_workflow(created.target)


def _replay_here(run_id: str, as_resume: bool) -> Report:
    with foreground.stdout_kept_clean(True):
        load_code(run_id)
        return with_engine(lambda engine: engine.replay(run_id, as_resume=as_resume)).to_json()


def _unchecked(run_id: str, why: object) -> Report:
    return {"id": run_id, "verdict": None, "error": str(why)}


def _in_child(db: str, reply: pool.Reply, folder: str, run_ids: list[str], as_resume: bool) -> None:
    reports = []
    with as_command(db):
        for run_id in run_ids:
            try:
                reports.append(_replay_here(run_id, as_resume))
            except JalonError as error:
                reports.append(_unchecked(run_id, error))
    reply(reports)


def _report_death(run_id: str, status: int) -> Report:
    return _unchecked(run_id, f"The process that was replaying it ended with status {status}. Replay it by its id.")


async def _replay_unfinished(engine: Engine, as_resume: bool) -> list[Report]:
    projects, unreadable = await pool.group_by_project(await list_unfinished(engine), engine.inspect)
    reports = [_unchecked(run_id, error) for run_id, error in unreadable.items()]
    for project, run_ids in projects.items():
        reports += await pool.map_projects(
            engine.location, {project: run_ids}, _in_child, [as_resume], on_death=_report_death
        )
    return reports


def _report_lines(report: Report) -> Iterator[Text]:
    verdict = report["verdict"]
    style = "green" if verdict == "identical" else "red"
    yield line("Run ", (report["id"], "bold"), ": ", (verdict or "not checked", style))
    if problem := report.get("error") or report["divergence"]:
        yield from display.quoted(problem, "  ")
    if report.get("resumable"):
        yield line("  Today's code can resume it", ": a resume doesn't go back over that." if problem else ".")
    elif obstacle := report.get("obstacle"):
        yield line(("  Today's code can't resume it.", "red"))
        yield from display.quoted(obstacle, "  ") if obstacle != problem else ()


def _moment_lines(moment: Moment) -> Iterator[Text]:
    run = moment.run
    yield display.headline(run) + line(f", at entry {moment.seq} ({local_time(moment.at)})")
    yield line(("Input: ", "bold"), brief(moment.input))
    yield from display.tree(run, most=50)
    for path, data in moment.data.items():
        yield line((f"Data of {path}:", "bold"))
        yield from display.quoted(as_text(data), "  ")
    if moment.steps:
        more = f" (the last {_MAX_STEPS}; --json has all)" if len(moment.steps) > _MAX_STEPS else ""
        yield line((f"Steps{more}:", "bold"))
    for step in moment.steps[-_MAX_STEPS:]:
        outcome = brief(step["result"]) if step["status"] == "done" else step["error"] or "no outcome yet"
        yield line((f"  {step['path']} ", "dim"), f"{step['name']}({brief(step['input'])}): {outcome}")
    yield from display.failure(run)
    for request in run.requests:
        yield line((f"Open {request.kind} {request.id}", "bold yellow"), f" from {request.path}:")
        yield from display.quoted(as_text(request.subject), "  ")

"""The commands that go back over a run: `checkpoints`, `replay`, `fork` and `diagram`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Final

import typer
from rich.text import Text

from jalon.cli import calls, display, foreground, inputs
from jalon.cli.context import Db, Id, Json, as_command, context, listing, with_engine, with_run
from jalon.cli.foreground import Manner
from jalon.cli.running import NewModel, NoWait, Quiet, resume_here
from jalon.cli.terminal import as_text, brief, line, note, print_json, show
from jalon.common.wording import local_time
from jalon.journal.errors import JalonError
from jalon.statemachine.audit.diagram import of_table
from jalon.statemachine.audit.fork import Repeat
from jalon.statemachine.audit.places import Moment
from jalon.statemachine.core.engine import loading
from jalon.statemachine.core.engine.served import Served, is_servable
from jalon.statemachine.core.errors import InvalidInput, Refused, UnknownRun
from jalon.statemachine.core.operations.declared import Machine
from jalon.statemachine.core.views.run import Run, history_of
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
    places = with_run(id, Engine.checkpoints, all=all)
    if as_json:
        print_json([place.to_json() for place in places])
    else:
        rows = [(str(p.seq), local_time(p.at), p.path, "no" if p.obstacle else "yes", p.text) for p in places]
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
    serve: Annotated[
        list[str] | None, typer.Option(metavar="MODULE", help="The code of served runs, as for an engine. Repeatable.")
    ] = None,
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
        moment = with_run(id, Engine.inspect_at, until)
        print_json(moment.to_json()) if as_json else show(_moment_lines(moment))
        return
    if id is not None:
        reports = [_replay_here(with_run(id, Engine.inspect), as_resume, _import(serve or []))]
    else:
        _import(serve or [])
        reports = listing(lambda engine: _replay_unfinished(engine, as_resume, serve or []))
    if as_json:
        print_json(reports if all else reports[0])
    elif reports:
        show(text for report in reports for text in _report_lines(report))
    else:
        note("No run is unfinished.")
    raise typer.Exit(int(any(report["verdict"] != "identical" for report in reports)))


def _import(modules: list[str]) -> Served:
    with foreground.stdout_kept_clean(True):
        return Served([loading.import_place(module, "")[0] for module in modules])


def _load_code(run: Run[Any], given: Served) -> None:
    created = history_of(run).created
    if history_of(run).served or (is_servable(created) and given.find(run.workflow, run.version)):
        return
    # Only steps need the folder itself, and the runs of a folder that is gone can still be audited.
    with suppress(InvalidInput):
        foreground.enter_folder(run.id, created.cwd)
    loading.load_workflow(created.target)


def _replay_here(run: Run[Any], as_resume: bool, given: Served) -> Report:
    with foreground.stdout_kept_clean(True):
        _load_code(run, given)
        return with_engine(Engine.replay, run.id, as_resume=as_resume, serve=list(given)).to_json()


def _unchecked(run_id: str, why: object) -> Report:
    return {"id": run_id, "verdict": None, "error": str(why)}


def _in_child(db: str, reply: pool.Reply, folder: str, run_ids: list[str], as_resume: bool, serve: list[str]) -> None:
    reports = []
    with as_command(db):
        given = _import(serve)
        for run_id in run_ids:
            try:
                reports.append(_replay_here(with_engine(Engine.inspect, run_id), as_resume, given))
            except JalonError as error:
                reports.append(_unchecked(run_id, error))
    reply(reports)


def _report_death(run_id: str, status: int) -> Report:
    return _unchecked(run_id, f"The process that was replaying it ended with status {status}. Replay it by its id.")


async def _replay_unfinished(engine: Engine, as_resume: bool, serve: list[str]) -> list[Report]:
    projects, unreadable = await pool.group_by_project(await list_unfinished(engine), engine.inspect)
    reports = [_unchecked(run_id, error) for run_id, error in unreadable.items()]
    for project, run_ids in projects.items():
        reports += await pool.map_projects(
            engine.location, {project: run_ids}, _in_child, [as_resume, serve], on_death=_report_death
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


@commands.command()
def fork(
    id: Id,
    at: Annotated[int, typer.Option(metavar="SEQ", help="The last entry to keep. See `jalon checkpoints`.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Go on, though the listed effects may repeat.")] = False,
    fork_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="The new run's id.")] = None,
    model: NewModel = None,
    model_option: calls.ModelOption = None,
    no_wait: NoWait = False,
    as_json: Json = False,
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Start a new run from a point in another, which is left as it is.

    Example: jalon fork last --at 12
    """
    run = with_run(id, Engine.inspect)
    options = inputs.read_model_options(model_option)
    repeats = with_engine(Engine.fork_effects, run.id, at=at)
    show(_repeat_lines(run.id, at, repeats), stderr=True)
    # Before anything is recorded: a fork that can't run would only be left lying about.
    with foreground.stdout_kept_clean(True):
        _load_code(run, Served())
    if not (yes or (sys.stdin.isatty() and sys.stderr.isatty() and typer.confirm("Fork it?", err=True))):
        if as_json:
            print_json({"id": None, "forkOf": run.id, "at": at, "effects": [each.to_json() for each in repeats]})
        raise Refused("Nothing was forked. To go on, give the same command with --yes.")
    forked = with_engine(Engine.fork, run.id, at=at, fork_id=fork_id, model=model, model_options=options)
    resume_here(forked.id, Manner(not no_wait, as_json, quiet))


def _repeat_lines(run_id: str, at: int, repeats: Sequence[Repeat]) -> Iterator[Text]:
    if not repeats:
        yield line(f"Run {run_id} has started no effect after entry {at}.")
        return
    yield line((f"Run {run_id} started these effects after entry {at}. The fork may repeat them:", "bold"))
    yield from display.table(
        [f"  {each.seq}", (each.path, "dim"), each.outcome, f"{each.step}({brief(each.input)})"] for each in repeats
    )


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

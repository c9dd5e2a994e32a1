"""`run` and `resume`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import typer

from jalon.cli import background, calls, foreground, inputs, programs, recovering
from jalon.cli.context import Db, Json, OptionalId, Tag, context, with_engine, with_run
from jalon.cli.foreground import Manner
from jalon.cli.terminal import print_json
from jalon.statemachine.core.clock import Clock, optional_microseconds
from jalon.statemachine.core.engine import creation, loading, relocation
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.state.budgets import Limits
from jalon.statemachine.core.views.run import Run, history_of
from jalon.statemachine.engine import Engine
from jalon.statemachine.workers import pool

commands = typer.Typer()

Timeout = Annotated[
    str | None, typer.Option(metavar="30m", help="End the run in error this long from now, waits included.")
]
Limit = Annotated[list[str] | None, typer.Option(metavar="NAME=N", help="A limit, such as max_steps=100. Repeatable.")]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Go on in the background, and print the id.")]
NoWait = Annotated[bool, typer.Option("--no-wait", help="Park the run and exit 3 when all that is left is to wait.")]
Root = Annotated[
    str | None, typer.Option(metavar="DIR", help="The project's folder here, if its runs were started at another.")
]
Priority = Annotated[int, typer.Option(metavar="N", help="Higher goes first, in a queue and at a limiter.")]
NewModel = Annotated[str | None, typer.Option(metavar="NAME", help="Have all of the run's agents use this model.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]


@commands.command()
@programs.with_program_flags
def run(
    target: Annotated[str, typer.Argument(metavar="TARGET", help=calls.TARGETS)],
    words: Annotated[
        str | None, typer.Argument(metavar="TASK", help="An agent's task, like --task. With -, stdin.")
    ] = None,
    input: calls.Input = None,
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="A known id continues or returns that run.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="A name to use in place of the id.")
    ] = None,
    task: calls.Task = None,
    model: calls.Model = None,
    model_option: calls.ModelOption = None,
    permission_mode: calls.PermissionMode = None,
    autonomy: calls.Autonomy = None,
    plan: calls.Plan = False,
    goal: calls.Goal = False,
    loop: Annotated[bool, typer.Option("--loop", help="Repeat the task: at its interval, or at its own pace.")] = False,
    skill: calls.Skill = None,
    max_rounds: calls.MaxRounds = None,
    check: calls.Check = None,
    timeout: Timeout = None,
    limit: Limit = None,
    tag: Tag = None,
    queue: Annotated[bool, typer.Option("--queue", help="Only record the run, for a worker.")] = False,
    priority: Priority = 0,
    delay: Annotated[str | None, typer.Option(metavar="10m", help="With --queue: start it this much later.")] = None,
    debounce: Annotated[
        str | None,
        typer.Option(
            metavar="KEY=30s", help="With --queue: one run for KEY, with the last input, once it is quiet this long."
        ),
    ] = None,
    detach: Detach = False,
    no_wait: NoWait = False,
    as_json: Json = False,
    quiet: Quiet = False,
    output: Annotated[
        Literal["result"] | None, typer.Option(metavar="result", help="Print the result as JSON, even text.")
    ] = None,
    parallel_checkpoint_out: Annotated[
        Path | None, typer.Option(metavar="FILE", help=".tb: park at a wait, and keep a pointer to the run here.")
    ] = None,
    parallel_resume_checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help=".tb: go on with the run that this points to.")
    ] = None,
    db: Db = None,
    *,
    program: programs.ProgramFlags,
) -> None:
    """Start a run.

    Example: jalon run flow.py:sweep --input '{"file": "incidents.json"}'

    Example: jalon run Main --task "Check the release branch"

    Example: jalon run refunds.tb --input '{"order": "A17"}' --manifest manifest.json --model sonnet
    """
    # The journal is found first, since the user's module may change directory as it is imported.
    _ = context.journal
    limits, tags = inputs.read_limits(limit), inputs.read_tags(tag)
    optional_microseconds(timeout)
    turn: dict[str, Any] = {"priority": priority, "delay": delay, "debounce": inputs.read_debounce(debounce)}
    creation.Turn.read(**turn)
    if not queue and (delay is not None or debounce is not None):
        raise InvalidInput("--delay and --debounce leave the run to a worker, so they go with --queue.")
    if words is not None and task is not None:
        raise InvalidInput("Give the task once, in quotes: after the file, or with --task.")
    task = task if words is None else words
    if is_piped := task == "-":
        task = inputs.read_file("-").strip()
        if not task:
            raise InvalidInput("The task is -, and nothing came on stdin. Pipe the task in, or give it in quotes.")
    pointer = parallel_checkpoint_out and parallel_checkpoint_out.absolute()
    _check_pointers(target, pointer, parallel_resume_checkpoint)
    manner = Manner(not (no_wait or pointer or parallel_resume_checkpoint), as_json, quiet, result_as_json=bool(output))
    manner = manner._replace(has_used_stdin=is_piped)
    if parallel_resume_checkpoint:
        if input is not None or id or name or timeout or tags or priority or queue or detach:
            raise InvalidInput("The run that a pointer names has its input and id. For more, use `jalon resume`.")
        given = program | ({"model": model} if model else {})
        _resume_from_pointer(parallel_resume_checkpoint.absolute(), pointer, given, manner, limits)
    if pointer and not programs.split(target):
        programs.refuse_flags({"parallel_checkpoint_out": pointer})
    # A program keeps it among its options, which `--parallel-resume-checkpoint` compares.
    turn["initiator"] = None if programs.split(target) else program.pop("initiator", None)
    flags = calls.Flags(input, task, model, permission_mode, autonomy, plan, goal, loop, skill, max_rounds, program)
    flags = dataclasses.replace(flags, model_options=inputs.read_model_options(model_option), check=check)
    with foreground.stdout_kept_clean(as_json):
        # A run logs its program's warnings, so its progress would show them a second time.
        call = calls.call_for(target, flags, warns=quiet or queue or detach)
    calls.tell_of_the_gate(call)
    run_id = creation.new_id(Clock().now()) if id is None else id
    call.is_reserved = not queue
    if queue and detach:
        raise InvalidInput("--queue leaves the run to a worker, and --detach runs it now. Give one of them.")

    async def record(engine: Engine) -> Run[Any]:
        recorded = await engine.start(call, id=run_id, name=name, timeout=timeout, limits=limits, tags=tags, **turn)
        return foreground.write_pointer(recorded, pointer)

    if queue:
        recorded = with_engine(record)
        print_json(foreground.summary(recorded) | {"exitCode": 0}) if as_json else print(recorded.id)
        raise typer.Exit
    if detach:
        with_engine(record)
        background.detach_recorded(run_id, no_wait=no_wait, as_json=as_json)
    foreground.resume_and_exit(record, manner, pointer=pointer, limits=limits, lift=False)


def _check_pointers(target: str, out: Path | None, resumed: Path | None) -> None:
    """Before anything is recorded or answered: a pointer may go to `out`, and `resumed` is one to a run of `target`."""
    if not (out or resumed):
        return
    from jalon.specs.hosting.options import Options
    from jalon.statemachine.strategies import pointers

    if out:
        pointers.check_place(out)
    if resumed:
        run_id = pointers.read_pointer(resumed).id
        run = with_run(run_id, lambda engine, _: engine.inspect(run_id))
        file, entry = programs.split(target) or (target, None)
        pointers.check_program(run, file)
        pointers.check_options(run, entry, Options(), [])


def _resume_from_pointer(
    file: Path, out: Path | None, flags: programs.ProgramFlags, manner: Manner, limits: Limits | None
) -> NoReturn:
    """The run keeps its program and its paths, so other flags may be given again but may not differ."""
    from jalon.statemachine.strategies import pointers
    from jalon.statemachine.strategies.launch import read_options

    pointer, given = pointers.read_pointer(file), programs.read_flags(flags)
    entry = given.pop("entry", None)
    options = read_options(given)

    async def answer(engine: Engine, run_id: str) -> Run[Any]:
        run = await engine.inspect(pointer.id)
        pointers.check_options(run, entry, options, [name for name in given if name != "human_decisions"])
        await pointers.decide(engine, pointer, options.human_decisions)
        return run

    run = with_run(pointer.id, answer)
    foreground.enter_folder_of(run)
    foreground.resume_and_exit(run.id, manner, pointer=out or file, limits=limits)


@commands.command()
def resume(
    id: OptionalId = None,
    all: Annotated[
        bool, typer.Option("--all", help="Every run that is interrupted or ready, but not failed or stopped.")
    ] = False,
    timeout: Timeout = None,
    limit: Limit = None,
    model: NewModel = None,
    model_option: calls.ModelOption = None,
    root: Root = None,
    detach: Detach = False,
    no_wait: NoWait = False,
    as_json: Json = False,
    quiet: Quiet = False,
    lift_nothing: Annotated[bool, typer.Option("--lift-nothing", hidden=True)] = False,
    db: Db = None,
) -> None:
    """Go on with a run: after a crash, an answer, a stop or a failure.

    Example: jalon resume last
    """
    if all == (id is not None):
        raise InvalidInput("Name one run, as in `jalon resume last`, or give --all.")
    limits = inputs.read_limits(limit)
    optional_microseconds(timeout)
    manner = Manner(not no_wait, as_json, quiet)
    flags = [*["--no-wait"] * no_wait, *(f"--limit={setting}" for setting in limit or ())]
    flags += [f"--timeout={timeout}"] if timeout else []
    flags += ["--lift-nothing"] * lift_nothing
    folder = None if root is None else pool.check_root(Path(root).expanduser().resolve())
    flags += [f"--root={folder}"] if folder else []
    if id is None:
        if timeout or limits or model or model_option:
            raise InvalidInput("--timeout, --limit, --model and --model-option are for one run. Resume it by its id.")
        if detach:
            background.detach(None, ["--all", *flags], as_json=as_json)
        recovering.resume_all(None, manner, folder)
    run_id = with_run(id, _found)
    if model is not None or model_option:
        with_engine(Engine.change_model, run_id, model, inputs.read_model_options(model_option))
    if detach:
        background.detach(run_id, [run_id, *flags], as_json=as_json)
    resume_here(run_id, manner, folder, timeout=timeout, limits=limits, lift=not lift_nothing)


async def _found(engine: Engine, run_id: str) -> str:
    return run_id


def start_recorded(run_id: str, manner: Manner, *, detach: bool) -> NoReturn:
    """Run a run that this command has just recorded."""
    if detach:
        background.detach_recorded(run_id, no_wait=not manner.stays, as_json=manner.as_json)
    resume_here(run_id, manner, lift=False)


def resume_here(run_id: str, manner: Manner, root: Path | None = None, **options: Any) -> NoReturn:
    """`options` are those of `Engine.resume`."""
    known = with_engine(Engine.inspect, run_id)
    with foreground.stdout_kept_clean(manner.as_json):
        prepare_to_run(known, root)
    foreground.resume_and_exit(run_id, manner, **options)


def prepare_to_run(run: Run[Any], root: Path | None = None) -> None:
    """Go to the run's folder and import its code, outside any event loop, as `jalon run` did."""
    history = history_of(run)
    if not (history.is_final or run.is_owned or history.served):
        project = pool.Project.of(history.created, root)
        relocation.current = project.relocation
        foreground.enter_folder(run.id, project.folder)
        loading.load_workflow(history.created.target)

"""`run` with a program's pointer file: writing one, and going on from one."""

from pathlib import Path
from typing import Any, NoReturn

from jalon.cli import foreground, programs
from jalon.cli.context import with_run
from jalon.cli.foreground import Manner
from jalon.statemachine.core.state.budgets import Limits
from jalon.statemachine.core.views.run import Run
from jalon.statemachine.engine import Engine


def check(target: str, out: Path | None, resumed: Path | None) -> None:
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


def point_at(run: Run[Any], file: Path | None) -> Run[Any]:
    if file:
        from jalon.statemachine.strategies.pointers import write_pointer

        write_pointer(file, run)
    return run


def resume_from(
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

    async def go_on(engine: Engine, run_id: str) -> Run[Any]:
        return point_at(await engine.resume(run_id, limits=limits), out or file)

    foreground.hold(run.id, go_on, manner)

"""`changes` and `undo`: what a run's agents did to files."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from jalon.cli import display
from jalon.cli.context import Db, Id, Json, with_run
from jalon.cli.running import Root
from jalon.cli.terminal import line, note, print_json, show
from jalon.common.wording import count_of
from jalon.statemachine.core.engine import relocation
from jalon.statemachine.core.errors import Refused
from jalon.statemachine.core.views.run import history_of
from jalon.statemachine.engine import Engine
from jalon.statemachine.workers import pool

if TYPE_CHECKING:
    from jalon.statemachine.agents.undoing import Changes

commands = typer.Typer()


@commands.command()
def changes(id: Id, root: Root = None, as_json: Json = False, db: Db = None) -> None:
    """Show what a run's agents changed with Write and Edit, as a diff. The effects of commands are not covered.

    Example: jalon changes last
    """
    found = with_run(_locate(id, root), Engine.changes)
    print_json(found.to_json()) if as_json else show(it for file in found.files for it in display.diff_lines(file.diff))
    show([*_refusals(found), *_limits(found)], stderr=True)


@commands.command()
def undo(
    id: Id,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Restore the files without asking.")] = False,
    root: Root = None,
    as_json: Json = False,
    db: Db = None,
) -> None:
    """Put back the files that `changes` shows, unless they have changed since. Commands' effects are not covered.

    Example: jalon undo last --yes
    """
    run_id = _locate(id, root)
    found = with_run(run_id, Engine.changes)
    wanted = [file for file in found.files if file.state == "changed"]
    show((line("  restore " if file.changes[0].before else "  delete  ", file.path) for file in wanted), stderr=True)
    show(_limits(found), stderr=True)
    if wanted and not (yes or (sys.stdin.isatty() and sys.stderr.isatty() and typer.confirm("Undo it?", err=True))):
        show(_refusals(found), stderr=True)
        if as_json:
            print_json(found.to_json())
        raise Refused("Nothing was undone. To go on, give the same command with --yes.")
    found = with_run(run_id, Engine.undo)
    show(_refusals(found), stderr=True)
    restored = sum(file.state == "restored" for file in found.files)
    if found.files:
        before = "its recorded changes" if found.unrecorded else "the run"
        note(f"As before {before}: {restored:,} of {count_of(len(found.files), 'file')}.")
    if as_json:
        print_json(found.to_json())
    raise typer.Exit(int(restored < len(found.files)))


def _locate(id: str, root: str | None) -> str:
    """The run's id. Its recorded paths are then taken to be under `root`."""
    run = with_run(id, Engine.inspect)
    if root:
        folder = pool.check_root(Path(root).absolute())
        relocation.current = pool.Project.of(history_of(run).created, folder).relocation
    return run.id


def _refusals(found: "Changes") -> Iterator[Text]:
    refused = (file for file in found.files if file.state == "refused")
    return (line(("can't be undone: ", "yellow"), f"{file.path}: {file.why}.") for file in refused)


def _limits(found: "Changes") -> Iterator[Text]:
    if not found.files:
        yield line("No change by Write or Edit is on record for this run.")
    if found.unrecorded:
        yield line(f"An earlier release made {count_of(found.unrecorded, 'such call')}, and kept nothing of the files.")
    ran = f" This run started {count_of(found.commands, 'command')}." if found.commands else ""
    yield line(f"The effects of commands and other tools are not covered.{ran}")

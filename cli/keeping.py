"""The commands that look after the journal: `prune`, `backup` and `migrate`."""

from collections.abc import Iterator
from typing import Annotated

import typer
from rich.filesize import decimal
from rich.text import Text

from jalon.cli import display
from jalon.cli.context import Db, Json, context, listing, on_existing_journal, with_engine
from jalon.cli.terminal import line, note, print_json, show
from jalon.common.times import to_datetime
from jalon.common.wording import count_of, local_time
from jalon.journal.format.pruned import PrunedRun
from jalon.journal.journal import journal_exists
from jalon.statemachine.audit.prune import Pruning, parse_age
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.engine import Engine

commands = typer.Typer()


@commands.command()
def prune(
    older_than: Annotated[
        str | None, typer.Option("--older-than", metavar="AGE", help="How long since a run's last entry, as in 30d.")
    ] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Also failed runs, which could be resumed.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    list_pruned: Annotated[bool, typer.Option("--list", help="List the runs pruned so far instead.")] = False,
    as_json: Json = False,
    db: Db = None,
) -> None:
    """Remove finished runs for good, keeping a record of each. Their ids can't be used again.

    Example: jalon prune --older-than 30d --dry-run
    """
    if list_pruned == (older_than is not None):
        raise InvalidInput("Give an age, as in `jalon prune --older-than 30d`, or else --list.")
    if older_than is None:
        runs = listing(Engine.pruned)
        if as_json:
            print_json([run.to_json() for run in runs])
        else:
            show(_pruned_table(runs)) if runs else note("No run has been pruned.")
        return
    parse_age(older_than)
    outcome = Pruning(dry_run)
    if journal_exists(context.journal):
        outcome = with_engine(lambda engine: engine.prune(older_than, failed=failed, dry_run=dry_run))
    print_json(outcome.to_json()) if as_json else _show_pruning(outcome)


def _pruned_table(runs: list[PrunedRun]) -> Iterator[Text]:
    rows = []
    for run in runs:
        times = [local_time(to_datetime(at)) for at in (run.ended_at, run.at)]
        rows.append([line(cell) for cell in (run.id, run.workflow, run.outcome, *times, run.by, run.head)])
    return display.table(rows, ("ID", "WORKFLOW", "OUTCOME", "ENDED", "PRUNED", "BY", "HEAD"))


def _show_pruning(outcome: Pruning) -> None:
    show(display.table([[line(run.id), line(run.workflow), line(run.outcome)] for run in outcome.removed]))
    runs = count_of(len(outcome.removed), "run")
    note(f"Would remove {runs}." if outcome.dry_run else f"Removed {runs}, and freed {decimal(outcome.freed_bytes)}.")
    show(display.first_of([f"Kept {id}: {why}" for id, why in outcome.kept.items()]), stderr=True)


@commands.command()
def backup(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Where to put the copy.")],
    replace: Annotated[bool, typer.Option("--replace", help="Replace an earlier backup at FILE.")] = False,
    as_json: Json = False,
    db: Db = None,
) -> None:
    """Copy the journal as it is at one instant, even while runs are live.

    Example: jalon backup backups/monday.db
    """
    if "://" in file:
        raise InvalidInput("A backup is a file. To copy the journal to a server, use: jalon migrate --to URL")
    copy = on_existing_journal(lambda engine: engine.backup(file, replace=replace))
    if as_json:
        print_json(copy.to_json())
    else:
        show([line(str(copy.file))])
        note(f"Copied {count_of(copy.runs, 'run')} ({decimal(copy.size_bytes)}). Use the copy with --db.")


@commands.command()
def migrate(
    to: Annotated[str, typer.Option("--to", metavar="URL", help="A PostgreSQL database with no runs in it.")],
    as_json: Json = False,
    db: Db = None,
) -> None:
    """Copy the journal to PostgreSQL, where its runs go on. Stop whatever uses it first.

    Example: jalon migrate --to postgresql://jalon@db.example.org/jalon
    """
    copy = on_existing_journal(lambda engine: engine.migrate(to))
    if as_json:
        print_json(copy.to_json())
    else:
        show([line(copy.to)])
        note(f"Copied {count_of(copy.runs, 'run')}. Set JALON_DB to the new journal everywhere.")
        note(f"Never resume a run from {context.journal} again: its effects would happen twice.")

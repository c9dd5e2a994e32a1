"""The commands that check, copy and trim the journal: `verify`, `export`, `prune`, `backup` and `migrate`."""

import asyncio
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Final

import typer
from rich.filesize import decimal
from rich.text import Text

from jalon.cli import display, inputs
from jalon.cli.context import Db, Id, Json, Tag, context, listing, on_existing_journal, with_engine, with_run
from jalon.cli.terminal import line, note, print_json, show
from jalon.common.wording import count_of, local_time
from jalon.journal.format.pruned import PrunedRun
from jalon.journal.journal import journal_exists
from jalon.statemachine.audit.prune import Pruning, parse_age
from jalon.statemachine.audit.verify_entries import Verification
from jalon.statemachine.core.errors import InvalidInput, UnknownRun
from jalon.statemachine.engine import Engine

commands = typer.Typer()

_VERDICTS: Final = {"intact": (0, "green"), "broken": (1, "bold red"), "unchecked": (2, "yellow")}


@commands.command()
def verify(
    target: Annotated[
        str | None, typer.Argument(metavar="[ID|DIR]", help="A run, or an exported folder. Default: the whole journal.")
    ] = None,
    head: Annotated[
        str | None, typer.Option("--head", metavar="HASH", help="A head or seal kept earlier, which must be there.")
    ] = None,
    reindex: Annotated[bool, typer.Option("--reindex", help="Rebuild the indexes and triggers that differ.")] = False,
    allow_plain: Annotated[
        bool, typer.Option("--allow-plain", help="With JALON_AUDIT_KEY set, accept runs that are not keyed.")
    ] = False,
    as_json: Json = False,
    db: Db = None,
) -> None:
    """Check that nothing recorded was changed. Exits 0 if intact, 1 if broken, 2 if it can't tell.

    Example: jalon verify last
    """
    from jalon.statemachine.audit.verify_bundle import is_bundle

    def check_bundle(folder: str) -> Verification:
        if reindex:
            raise InvalidInput(f"{folder} is a folder, which has no index. Leave --reindex out.")
        return asyncio.run(Engine.verify_bundle(folder, head=head, allow_plain=allow_plain))

    if target and (
        is_bundle(Path(target)) or (target.startswith(("/", "./", "../")) and not journal_exists(context.journal))
    ):
        outcome = check_bundle(target)
    else:
        try:
            outcome = on_existing_journal(
                lambda engine: engine.verify(target, head=head, reindex=reindex, allow_plain=allow_plain)
            )
        except UnknownRun:
            if not (target and os.path.exists(target)):
                raise
            outcome = check_bundle(target)
    print_json(outcome.to_json()) if as_json else show(_verification_lines(outcome))
    raise typer.Exit(_VERDICTS[outcome.verdict][0])


def _verification_lines(outcome: Verification) -> Iterator[Text]:
    counts = [count_of(outcome.runs, "run"), count_of(outcome.entries, "entry", "entries")]
    counts += [count_of(outcome.pruned, "pruned run")] * bool(outcome.pruned)
    checked = f" ({', '.join(counts)})" if outcome.ok else ""
    yield line(f"{outcome.subject}: ", (outcome.verdict, _VERDICTS[outcome.verdict][1]), checked)
    yield from display.first_of([finding.message for finding in outcome.findings])
    yield from display.first_of([f"Repaired: {finding.message}" for finding in outcome.repaired])
    yield from display.first_of(outcome.notes)
    if outcome.ok and outcome.head:
        yield line(f"  Head{' of the record of prunes' * outcome.subject.startswith('Journal')}: {outcome.head}")
    kinds = {finding.kind for finding in outcome.findings}
    if kinds - {"index", "schema", "key", "plain"}:
        yield line("Keep it as it is, and compare it with a backup or an earlier export.")
    elif kinds & {"index", "schema"}:
        yield line("Find out who changed the journal. Then --reindex rebuilds the indexes and triggers.")


@commands.command()
def export(
    id: Id,
    out: Annotated[
        str | None, typer.Option("--out", metavar="DIR", help="A new or empty folder, or an earlier export.")
    ] = None,
    otlp: Annotated[str | None, typer.Option("--otlp", metavar="URL", help="An OpenTelemetry collector.")] = None,
    as_json: Json = False,
    db: Db = None,
) -> None:
    """Write a run into a folder that verifies alone, with a report for people; or send it as a trace.

    Example: jalon export last --out audit/refund-17
    """
    if otlp is not None and out is None:
        sent = with_run(id, Engine.export_trace, otlp)
        print_json(sent.to_json()) if as_json else print(sent.trace_id)
        note(f"Sent {count_of(sent.spans, 'span')} of run {sent.id}.")
        return
    if out is None or otlp is not None:
        raise InvalidInput("Give one of --out DIR and --otlp URL.")
    bundle = with_run(id, Engine.export, out)
    if as_json:
        print_json(bundle.to_json())
    else:
        show([line(str(bundle.folder))])
        note(f"Exported run {bundle.id}: start with report.md. To check it later, keep this line elsewhere:")
        note(f"jalon verify {shlex.quote(str(bundle.folder))} --head {bundle.seal}")


@commands.command()
def prune(
    ids: Annotated[list[str] | None, typer.Argument(metavar="ID", help="Whole ids of runs to erase.")] = None,
    tag: Tag = None,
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

    Example: jalon prune --tag customer=c1
    """
    tags = inputs.read_tags(tag)
    if list_pruned == bool(older_than is not None or ids or tags):
        raise InvalidInput(
            "Give an age, as in `jalon prune --older-than 30d`, ids or --tag NAME=VALUE; or else --list."
        )
    if list_pruned:
        runs = listing(Engine.pruned)
        if as_json:
            print_json([run.to_json() for run in runs])
        elif runs:
            show(display.table(map(_pruned_row, runs), ("ID", "WORKFLOW", "OUTCOME", "ENDED", "PRUNED", "BY", "HEAD")))
        else:
            note("No run has been pruned.")
        return
    if older_than is not None:
        parse_age(older_than)
    outcome = Pruning(dry_run)
    # An erasure must not seem to have worked on a mistyped path.
    if ids or tags or journal_exists(context.journal):
        outcome = (on_existing_journal if ids or tags else with_engine)(
            lambda engine: engine.prune(older_than, ids=ids or None, tags=tags or None, failed=failed, dry_run=dry_run)
        )
    print_json(outcome.to_json()) if as_json else _show_pruning(outcome)


def _pruned_row(run: PrunedRun) -> list[str]:
    return [run.id, run.workflow, run.outcome, local_time(run.ended_at), local_time(run.at), run.by, run.head]


def _show_pruning(outcome: Pruning) -> None:
    show(display.table([run.id, run.workflow, run.outcome] for run in outcome.removed))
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

"""`batch`."""

import dataclasses
from typing import Annotated, Any

import typer

from jalon.cli import background, calls, foreground, inputs, programs
from jalon.cli.context import Db, Json, Tag, context, with_engine
from jalon.cli.foreground import Manner
from jalon.cli.running import Detach, NoWait, Priority, Quiet
from jalon.cli.terminal import show, warning_lines
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.views.run import Run
from jalon.statemachine.engine import Engine

commands = typer.Typer()


def _job(target: str, flags: calls.Flags) -> object:
    from jalon.statemachine.batches.spec import Job

    call = calls.call_for(target, flags, per_row=True)
    calls.tell_of_the_gate(call)
    assert call.target
    return call if call.target.kind != "python" else Job(call.target, call.name)


def _read_columns(settings: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for setting in settings:
        name, _, header = (part.strip() for part in setting.partition("="))
        if not (name and header) or columns.setdefault(name, header) != header:
            raise InvalidInput(f"--column takes ARG=HEADER, once for each argument, as in 'id=Order no.': {setting!r}")
    return columns


@commands.command()
@programs.with_program_flags
def batch(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="What runs on each row, as for `run`.")],
    file: Annotated[str, typer.Argument(metavar="FILE", help="CSV, TSV, JSON Lines, a JSON array, xlsx or SQLite.")],
    key: Annotated[str | None, typer.Option(metavar="COLUMN", help="What tells rows apart. Default: content.")] = None,
    concurrency: Annotated[int, typer.Option(metavar="N", help="Rows at a time.")] = 16,
    rate: Annotated[str | None, typer.Option(metavar="10/s", help="Start rows no faster than this.")] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="The batch to continue.")] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the results, as .csv, .jsonl, .xlsx or .db.")
    ] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Try again the rows that failed.")] = False,
    rerun_changed: Annotated[
        bool, typer.Option("--rerun-changed", help="Run rows that changed after finishing or having an effect.")
    ] = False,
    skip_invalid: Annotated[bool, typer.Option("--skip-invalid", help="Go on without rows that don't fit.")] = False,
    max_failures: Annotated[int | None, typer.Option(metavar="N", help="Start no more rows after N fail.")] = None,
    max_cost: Annotated[
        str | None, typer.Option(metavar="AMOUNT", help="Start no more rows once all have spent this.")
    ] = None,
    limit: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N", help="A limit for each row, such as max_cost=0.05. Repeatable."),
    ] = None,
    priority: Priority = 0,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Of a text file that isn't UTF-8.")] = None,
    delimiter: Annotated[str | None, typer.Option(metavar="CHAR", help="What separates cells, or `tab`.")] = None,
    decimal: Annotated[str | None, typer.Option(metavar=".|,", help="The mark before a fraction.")] = None,
    date_format: Annotated[str | None, typer.Option(metavar="%d/%m/%y", help="How dates are written.")] = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="ARG=HEADER", help="The column that fills an argument. Repeatable.")
    ] = None,
    no_totals: Annotated[bool, typer.Option("--no-totals", help="Rows that look like totals are data.")] = False,
    table: Annotated[str | None, typer.Option(metavar="NAME", help="Of a SQLite file that has several.")] = None,
    sql: Annotated[str | None, typer.Option(metavar="SELECT", help="The rows to read from a SQLite file.")] = None,
    task: Annotated[str | None, typer.Option(metavar="TEXT", help="An agent's task, with {column}s in it.")] = None,
    tag: Tag = None,
    model: calls.Model = None,
    model_option: calls.ModelOption = None,
    permission_mode: calls.PermissionMode = None,
    autonomy: calls.Autonomy = None,
    plan: calls.Plan = False,
    max_rounds: calls.MaxRounds = None,
    check: calls.Check = None,
    detach: Detach = False,
    no_wait: NoWait = False,
    as_json: Json = False,
    quiet: Quiet = False,
    db: Db = None,
    *,
    program: programs.ProgramFlags,
) -> None:
    """Run TARGET on each row of a file. The same command again goes on, and pays for nothing twice.

    Example: jalon batch flow.py:refund refunds.csv --key order --out results.csv
    """
    _ = context.journal
    with foreground.stdout_kept_clean(as_json):
        flags = calls.Flags(None, task, model, permission_mode, autonomy, plan, max_rounds=max_rounds, program=program)
        flags = dataclasses.replace(flags, model_options=inputs.read_model_options(model_option), check=check)
        job = _job(target, flags)
    options: dict[str, Any] = {"task": task, "key": key, "name": name, "concurrency": concurrency, "rate": rate}
    options |= {"out": out, "encoding": encoding, "max_failures": max_failures, "retry_failed": retry_failed}
    options |= {"rerun_changed": rerun_changed, "skip_invalid": skip_invalid, "tags": inputs.read_tags(tag)}
    options |= {"priority": priority, "limits": inputs.read_limits(limit)}
    options |= {"delimiter": delimiter, "decimal": decimal, "date_format": date_format, "table": table, "sql": sql}
    options |= {"columns": _read_columns(column or []), "no_totals": no_totals}
    options["max_cost"] = None if max_cost is None else inputs.read_cost(max_cost, "--max-cost")

    async def record(engine: Engine) -> Run[Any]:
        recorded = await engine.batch(job, file, queue=True, **options)
        if quiet or detach:
            # Otherwise the pass's progress shows them.
            show(warning_lines(recorded.warnings), stderr=True)
        return recorded

    if detach:
        foreground.enter_folder_of(recorded := with_engine(record))
        background.detach_recorded(recorded.id, no_wait=no_wait, as_json=as_json)
    manner = Manner(not no_wait, as_json, quiet, json_keys=("id", "state", "counts", "cost"))
    foreground.resume_and_exit(record, manner, lift=False)

"""Which batch a pass belongs to, and the refusal of one that would run that batch's rows again."""

import os
import shlex
from pathlib import Path
from typing import Final

import msgspec
from msgspec.structs import replace

from jalon.journal.queries import batches
from jalon.journal.rows import RunRow
from jalon.journal.store.reader import Reader
from jalon.specs.tables import Snapshot
from jalon.specs.text import InvalidFile
from jalon.statemachine.batches.plan import Checker
from jalon.statemachine.batches.spec import Job, PassSpec, short_digest
from jalon.statemachine.core import frontend, runs

_READING_FLAGS: Final = {
    "delimiter": "--delimiter",
    "decimal": "--decimal",
    "date_format": "--date-format",
    "columns": "--column",
}


def name_of(job: Job, file: Path | None, given: str | None) -> str:
    if given is not None:
        runs.check_name("name", given)
        return given
    if file is None:
        raise frontend.InvalidInput('Rows from a program need a name, by which the batch goes on: name="refunds-may".')
    what = os.path.abspath(job.fixed["file"]) if job.fixed else f"{job.target.file}:{job.name}"
    what += f":{job.name}" if job.target.kind == "program" else ""
    stem = "".join(letter if letter.isalnum() else "_" for letter in file.stem[:40])
    return f"{stem}-{short_digest(f'{what} {file}', 8)}"


def refuse_if_moved(reader: Reader, spec: PassSpec) -> None:
    """For a batch that is named after its paths. Under a new name, all that it had paid for would run again."""
    if batches.any_row_id(reader, spec.batch):
        return
    for row in batches.every_pass(reader):
        was = spec_of(reader, row)
        if (was.job.name, Path(was.file).name) != (spec.job.name, Path(spec.file).name) or was.batch == spec.batch:
            continue
        # If the rows' file is the same one, it is the code that may have moved.
        old, new = (_code_of(was.job), _code_of(spec.job)) if was.file == spec.file else (was.file, spec.file)
        is_gone = old != new and (not os.path.exists(old) or os.path.realpath(old) == os.path.realpath(new))
        if is_gone and (not row.final or batches.any_row_id(reader, was.batch)):
            raise frontend.InvalidInput(
                f"This looks like the batch {row.name}, which ran with {old}, and that file has moved. As a new batch, "
                f"every row would run again. To continue that one, add: --name {shlex.quote(row.name or '')}\n"
                "To start afresh, give a --name that is new."
            )


def _code_of(job: Job) -> str:
    return os.path.join(job.cwd or "", job.fixed.get("file") or job.target.file)


def spec_of(reader: Reader, row: RunRow) -> PassSpec:
    return msgspec.json.decode(reader.creation(row.id).input, type=dict[str, PassSpec])["spec"]


def refuse_other_reading(
    name: str, last: PassSpec, spec: PassSpec, workflow: runs.AnyWorkflow, rows: Snapshot | None
) -> None:
    """Refuse flags by which rows that have run would seem new, or another table's rows would pass for them."""
    was, table = last.options.get("table"), spec.options.get("table")
    if was and table and was != table:
        raise frontend.InvalidInput(f"The batch {name} is of the table {was}. Give {table} a --name of its own.")
    changed = [it for it in _READING_FLAGS if last.options.get(it) != spec.options.get(it)]
    # A pipe can't be read again.
    if not changed or spec.rerun_changed or not (rows or os.path.isfile(spec.file)):
        return
    earlier = {it: value for it, value in spec.options.items() if it not in changed}
    earlier |= {it: last.options[it] for it in changed if it in last.options}
    try:
        before = Checker(replace(spec, options=earlier), workflow, rows).keys()
    except (InvalidFile, frontend.InvalidInput):
        return  # The file has changed with the flags.
    if lost := len(before - Checker(spec, workflow, rows).keys()):
        flags = " and ".join(_READING_FLAGS[it] for it in changed)
        raise frontend.InvalidInput(
            f"The last pass of {name} differed in {flags}, so {lost:,} of its rows would be read otherwise, and run "
            "again. Nothing was run. Give the flags as they were, or --rerun-changed to run those rows again."
        )


def with_naming(reader: Reader, spec: PassSpec) -> PassSpec:
    """A batch that the first release began reads its headers as that did, or its rows would seem new and run again."""
    known, latest = batches.any_row_id(reader, spec.batch), replace(spec, naming=2)
    return spec if known and not known.startswith(f"{spec.batch}_{latest.scheme[0]}") else latest


def earlier_passes(reader: Reader, spec: PassSpec, name: str) -> list[RunRow]:
    """Those that would go on. Refuses what would run this batch's rows a second time, or pass them off as run."""
    passes = batches.passes(reader, spec.batch)
    for row in passes:
        # One that is only recorded can be taken over: if its command still lives, it finds that it was.
        if row.is_owned:
            raise runs.RunOwned(f"The batch {name} is being run. Follow it with: jalon workflow {row.id} --watch")
    known = batches.any_row_id(reader, spec.batch)
    if known and not known.startswith(f"{spec.batch}_{spec.scheme}"):
        how = "another workflow or --key"
        if passes:
            was = spec_of(reader, passes[-1])
            how = f"{was.job.name} and {f'--key {was.key}' if was.key else 'no --key'}"
        raise frontend.InvalidInput(
            f"The batch {name} began with {how}, so all would run again. Keep to that, or rename it."
        )
    return [row for row in passes if row.state not in ("done", "error")]

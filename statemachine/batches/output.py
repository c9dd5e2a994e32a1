"""A batch's results as a file: the input's rows in their order, each with how its run stands."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from jalon.journal.queries import batches
from jalon.journal.store.reader import Reader
from jalon.journal.values.codec import JSON
from jalon.specs.tables import RESULT_COLUMNS, output_format, write_table
from jalon.statemachine.batches.plan import Item, Plan
from jalon.statemachine.batches.roster import Roster
from jalon.statemachine.batches.spec import PassSpec
from jalon.statemachine.core.frontend import Machine, local_path
from jalon.statemachine.core.runs import AnyWorkflow, fold_snapshot, require_run

_ROWS_A_READ: Final = 100
_OUTDATED: Final = "The row has changed since this run began. Use --rerun-changed to run it as it is now."


def write(reader: Reader, spec: PassSpec, plan: Plan, roster: Roster, workflow: AnyWorkflow) -> None:
    assert spec.out
    # Ours keep their names, since programs read them.
    path = Path(local_path(spec.out))
    spell = str.casefold if output_format(path) == "sqlite" else str
    columns = [f"{it} (input)" if spell(it) in RESULT_COLUMNS else it for it in plan.heading.columns]
    rows = _rows(reader, iter(plan), roster, workflow)
    write_table(path, (*columns, *RESULT_COLUMNS), rows, lambda row: row[len(columns)] != "skipped")


def _rows(reader: Reader, items: Iterator[Item], roster: Roster, workflow: AnyWorkflow) -> Iterator[list[Any]]:
    is_machine = isinstance(workflow, Machine)
    while chunk := [(item, roster.entrants.get(item.key)) for item in itertools.islice(items, _ROWS_A_READ)]:
        results = batches.results(reader, [roster.run_id(entrant) for _, entrant in chunk if entrant])
        for item, entrant in chunk:
            if entrant is None:
                yield [*JSON.load(item.cells), "skipped", None, item.problem, None]
                continue
            run_id = roster.run_id(entrant)
            result = JSON.load(results[run_id]) if run_id in results else None
            if is_machine and run_id in results:
                # Its result is its data, which it recorded change by change.
                result = JSON.load(fold_snapshot(reader.snapshot(require_run(reader, run_id))).root.result)
            error = _OUTDATED if entrant.is_outdated else entrant.error
            yield [*JSON.load(item.cells), entrant.state, result, error, run_id if entrant.exists else None]

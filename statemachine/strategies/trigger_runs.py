"""Recording the run that a program's `on request` trigger starts, within the trigger's limits."""

from hashlib import sha256
from typing import Any

from jalon.common.times import to_datetime
from jalon.journal.queries import listing
from jalon.journal.store.store import Store
from jalon.specs.language.compiled import Trigger
from jalon.statemachine.core.frontend import Refused, WorkflowCall
from jalon.statemachine.core.runs import Host, describe_run, require_workflow


class TooManyRuns(Refused):
    pass


async def fire(host: Host, trigger: Trigger, call: WorkflowCall[Any], initiator: str | None = None) -> str:
    """The id of a new pending run. The day's runs are numbered, so the count holds across servers and restarts."""
    now, most = host.now(), trigger.max_runs_per_day
    timeout = None if trigger.timeout_ms is None else trigger.timeout_ms / 1000
    created = describe_run(require_workflow(call), now, timeout=timeout)
    created.initiator = initiator or ""
    key = sha256(f"{trigger.runs} {trigger.name}".encode()).hexdigest()[:8]
    prefix = f"request_{key}_{to_datetime(now):%Y%m%d}_"

    def record(store: Store) -> str:
        last = (listing.last_id(store, prefix) or "").removeprefix(prefix)
        number = int(last) if last.isdecimal() else 0
        while most is None or number < most:
            run_id = f"{prefix}{(number := number + 1):09}"
            if not store.pruned_run(run_id) and store.create(run_id, created, own=False):
                return run_id
        raise TooManyRuns(f"{trigger.name} has reached its max_runs_per_day of {most:,}. Try after midnight, UTC.")

    return await host.transact(record)

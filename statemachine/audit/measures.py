"""The figures by which a journal is monitored."""

from collections import Counter
from typing import NamedTuple

from jalon.common.times import SECOND, earliest
from jalon.journal.format.entries import State
from jalon.journal.queries import listing, ready
from jalon.journal.store.reader import Reader
from jalon.statemachine.core.views.limiters import LimiterStatus, list_limiters
from jalon.statemachine.core.views.run import RunSummary, is_answerable


class Measures(NamedTuple):
    """`runs` is by workflow and by the state that is shown. An age is 0 when there is nothing to have one."""

    runs: Counter[tuple[str, State]]
    oldest_ready_seconds: float
    oldest_request_seconds: float
    open_requests: int
    open_doubts: int
    limiters: list[LimiterStatus]


def measure(reader: Reader, now: int) -> Measures:
    counts, running = listing.count_by_workflow(reader)
    runs = Counter({(workflow, state): count for workflow, state, count in counts})
    runs.update((row.workflow, RunSummary.of(row, now).state) for row in running)
    requests = [row.opened for row in reader.open_requests() if is_answerable(row.opened, now)]
    ready_at = earliest(
        ready.first_due_at(reader, now), *(row.updated_at for row in ready.left_unfinished(reader, now))
    )

    def age(since: int | None) -> float:
        return 0 if since is None else max(now - since, 0) / SECOND

    opened_at, doubts = earliest(*(each.at for each in requests)), sum(each.kind == "doubt" for each in requests)
    return Measures(runs, age(ready_at), age(opened_at), len(requests), doubts, list_limiters(reader, now))

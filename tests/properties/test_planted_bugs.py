"""The search must find each of these bugs, or its silence about the real engine would mean nothing."""

import asyncio
from collections import deque

import pytest
from hypothesis import strategies as st
from msgspec.structs import replace
from properties.generating import STEPS, WORKFLOWS
from properties.nodes import Child, Embed, Group, Race, Request, Series, Step
from properties.outside import Broken
from properties.searching import search

from jalon.journal.format import entries as e
from jalon.journal.limiters.queue import Queue
from jalon.journal.limiters.records import Bucket
from jalon.journal.store.store import Store
from jalon.journal.store.writer import Writer
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.supervisor import Supervisor
from jalon.statemachine.core.operations import doubts, step_runner
from jalon.statemachine.core.operations.attempt import Attempts
from jalon.statemachine.core.operations.branches import Branches
from jalon.statemachine.core.operations.embedding import Embedding
from jalon.statemachine.core.operations.workflow import WorkflowCall
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.core.runtime.scheduler import Slots
from jalon.statemachine.core.state import recovery
from jalon.statemachine.core.state.budgets import Budget

BUGS = {}
THREE_STEPS = st.tuples(STEPS, STEPS, STEPS)
SERIES = st.builds(Series, THREE_STEPS)


def planted(owner, name, found, workflows=WORKFLOWS):
    """The decorated function stands in for `owner.name`, which it gets first. `found` is what the search says.

    A bug that needs one kind of node is looked for in `workflows` of that kind, only to keep the suite quick.
    """

    def plant(bug):
        BUGS[bug.__name__] = owner, name, bug, found, workflows
        return bug

    return plant


@planted(Execution, "__init__", "Promise 3: .* before its intent was on disk")
def no_intent_before_the_effect(real, run, *arguments):
    real(run, *arguments)
    run.flush = lambda: asyncio.sleep(0)


@planted(Store, "append", "Promise 10: an owner appended after another had taken its run")
def no_epoch_check(real, store, appends):
    for append in appends:
        append.lease.epoch = store.run(append.lease.run_id).epoch
    return real(store, appends)


@planted(Branches, "_result", "Promise [56]: .* gave", st.builds(Group, THREE_STEPS))
def results_in_completion_order(real, branches):
    result = real(branches)
    return list(branches._outcomes.values()) if isinstance(result, list) else result


@planted(recovery, "next_action", "Promise 4: the open `once` intent at .* is run again")
def an_open_once_intent_is_run_again(real, record, effect, **facts):
    action = real(record, effect, **facts)
    return "repeat" if action == "reconcile" else action


@planted(step_runner, "_is_known_unapplied", "Promise 4: the once effect .* happened [2-9] times")
async def a_doubt_is_taken_for_no_effect(real, attempts, why):
    return True


@planted(Writer, "append", "Promise 5: the race at .* has no recorded winner")
def a_races_winner_is_not_recorded(real, writer, lease, entry, number=None):
    if not isinstance(entry, e.GroupDecided):
        real(writer, lease, entry, number)


@planted(Attempts, "_intent", "Promise 4: .* is not the attempt after")
def each_attempt_has_a_new_key(real, attempts, earlier):
    intent = real(attempts, earlier)
    intent.key += "+" * bool(earlier)
    return intent


@planted(
    doubts, "settle_leftovers", "Promise 4: the run is done, but these have no outcome", st.builds(Race, THREE_STEPS)
)
async def a_losers_open_intent_is_forgotten(real, root):
    pass


@planted(Budget, "__init__", "Promise 9: .* may take", st.builds(Child, st.tuples(SERIES), st.just(2)))
def a_restart_refunds_the_budget(real, budget, *arguments):
    real(budget, *arguments)
    budget.spent.clear()


@planted(Slots, "__init__", "Promise 9: .* wide", st.builds(Group, THREE_STEPS, st.just(2)))
def a_group_is_wider_than_asked(real, slots, count, on_vacancy):
    real(slots, count + 1, on_vacancy)


@planted(Supervisor, "receive", "Promise 11: an intent at .* comes after a stop", SERIES)
def a_stop_is_ignored(real, supervisor, message):
    if not isinstance(message, e.StopRequested):
        real(supervisor, message)


@planted(Writer, "flush_at_once", "Promise 3: .* before its intent was on disk", SERIES)
def a_commit_that_went_to_the_thread_is_taken_for_done(real, writer):
    was_idle = writer._committing is None
    return real(writer) or (was_idle and writer._committing is not None)


@planted(WorkflowCall, "check", "Promise 7: .* went on with other arguments", st.builds(Child, st.tuples(SERIES)))
def a_childs_arguments_are_not_checked(real, call, parent, record):
    pass


@planted(Host, "abandon_dropped", "Promise 13: a run that the engine dropped is still its own", SERIES)
async def a_dropped_run_is_forgotten(real, host):
    host.dropped.clear()


@planted(Attempts, "await_thread", "Promise 6: .* gave .*NoThread", st.just(Step(is_sync=True)))
async def a_step_with_no_thread_has_failed(real, attempts, settles):
    return True


def limited(*names):
    return st.builds(Group, st.tuples(*[st.just(Step(limiters=names))] * 3))


@planted(Bucket, "has_room", "Promise 9: .* are all past the limiter single", limited("single"))
def a_limiter_lets_one_more_in(real, bucket, settings):
    return real(bucket, replace(settings, concurrency=settings.concurrency + 1))


@planted(Queue, "begin", "Promise 9: .* began within 10 s under the limiter paced", limited("paced"))
def a_dead_processs_starts_are_forgotten(real, queue, ticket, begun_at, *lasted):
    real(queue, ticket, begun_at if lasted else None, *lasted)


@planted(Queue, "end_machines", "Promise (9|12): ", st.builds(Child, st.tuples(STEPS), st.none(), st.just(True)))
def a_workflow_keeps_its_permit_for_ever(real, queue, run_id, paths):
    pass


@planted(Store, "wake", "Promise 12: ", limited("paced"))
def a_parked_waiter_is_never_woken(real, store, run_id):
    return "ready"


def embedded(how):
    return st.builds(Embed, THREE_STEPS, st.just(how)).map(lambda embed: Series((embed, Request())))


@planted(Embedding, "__init__", "Promise [57]: ", embedded("as completed"))
def embedded_code_is_replayed_in_the_order_of_its_calls(real, embedding, *arguments):
    real(embedding, *arguments)
    embedding._endings = deque(sorted(embedding._endings, key=lambda ending: ending.branch))


@planted(
    Embedding,
    "_leave",
    "Promise 9: .* after it was cancelled",
    st.builds(Embed, st.tuples(STEPS, SERIES), st.just("first")),
)
def a_cancelled_call_goes_on(real, embedding, index):
    embedding._left.add(index)


@pytest.mark.chaos
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_found(monkeypatch, name):
    owner, attribute, bug, found, workflows = BUGS[name]
    real = getattr(owner, attribute)
    monkeypatch.setattr(owner, attribute, lambda *arguments, **options: bug(real, *arguments, **options))
    with pytest.raises(Broken, match=found):
        search(1, 1500, workflows, shrinks=False)

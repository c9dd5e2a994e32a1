import asyncio
import os

import pytest
from hypothesis import given
from properties import nodes
from properties.generating import WORKFLOWS
from properties.nodes import Catch, Child, Embed, Finally, Group, Race, Request, Series, Sleep, Step
from properties.outside import Outside
from properties.searching import search, seeded
from properties.simulation import COUNTED_ENTRIES, Schedule, simulate

from jalon.testing import Script, crash_sweep, faults, run_with_faults

SEED = int(os.environ.get("SEED", 1))


@pytest.mark.parametrize("examples", [80, pytest.param(250, marks=pytest.mark.chaos)])
def test_generated_workflows_keep_the_promises_whatever_befalls_them(examples):
    counts = search(SEED, examples)
    # Or a change to the generator could leave the search with nothing to find.
    assert counts["crash"] > 1.6 * examples
    for event in ("outage", "stop", "cancel", "drain", "takeover", "delay", "answer", "retried", "deploy", "diverged"):
        assert counts[event], event
    for event in ("failed write", "refused threads", "commits on the loop", "crashes beside another run"):
        assert counts[event], event
    for kind in COUNTED_ENTRIES:
        assert counts[f"{kind} entries"], kind
    for ending in ("done", "failed", "expired", "cancelled"):
        assert counts[f"ended {ending}"], ending


def test_a_child_that_has_begun_and_is_cancelled_as_it_waits_for_its_permit_again_cleans_up():
    child = Child((Step(),), is_exclusive=True)
    faults = ("crash at point 0", "deploy at point 5", "crash at point 7", "cancel at point 2")
    assert simulate(child, Schedule(faults, company=(child,)))["ended cancelled"] == 1


def test_a_run_goes_on_if_its_process_parked_it_and_died_before_parking_its_ticket():
    tree = Embed((Step(limiters=("paced",)), Step()), "timeout")
    faults = ("crash at point 7", "crash at point 7", "failed write at point 6", "crash at point 2")
    assert simulate(tree, Schedule(faults, pauses=(0,), picks=(0,), is_exclusive=True))["ended done"] == 1


def test_two_steps_do_not_swap_a_lock_for_a_permit_for_ever():
    locked, both = {"lock": "lock", "timeout": 3, "declares": True}, {"refusals": 2, "limiters": ("single", "paced")}
    step = Step(effect="idempotent", is_sync=True, **locked, **both)
    first = Step(effect="none", reconciles=True, is_sync=True, lock="lock", declares=True)
    broken = Step(effect="idempotent", reconciles=True, is_sync=True, is_broken=True, timeout=3, declares=True)
    company = (
        Finally((first, Step(reconciles=True, limiters=("single",), **locked))),
        Race((Request(kind="signal", answer=None, timeout=3600), broken)),
    )
    faults = ("crash at point 3", "crash at point 3", "crash at point 10", "takeover at point 0", "crash at point 8")
    timing = {"pauses": (2, 0, 7, 0, 2), "picks": (2,), "stays": True, "commits": ("inline",), "refused_threads": 1}
    schedule = Schedule(faults, company=company, is_served=True, **timing)
    assert simulate(Embed((Step(**both), step, step), "task group", 8), schedule)["crash"] == 4


def as_a_user_would(tree):
    """The call, and the options with which a user would test it."""
    labelled = {label: node for node, label in tree.walk()}

    def setup():
        nodes.OUTSIDE.set(outside := Outside())
        return outside

    def check(run, outside):
        assert run.state != "done" or ("ok", run.result) in nodes.model(tree)
        assert all(len(seen) == 1 for label, seen in outside.effects.items() if labelled[label].effect != "none")

    def answer(request):
        node = labelled[label := request.subject["label"]]
        return node.answer and (node.answer == "yes" if request.kind == "approval" else node.said(label))

    signals = {label: [node.said(label)] for label, node in labelled.items() if getattr(node, "answer", None)}
    script = Script(approve=answer, reply=answer, signals=signals)
    return nodes.main(nodes.dump(tree)), {"script": script, "setup": setup, "check": check}


@pytest.mark.chaos
@seeded(SEED, 8)
@given(WORKFLOWS)
def test_the_sweep_raises_no_false_alarm_on_a_sound_workflow(tree):
    call, options = as_a_user_would(tree)
    assert not asyncio.run(crash_sweep(call, **options, crash_recovery=False)).missed


@pytest.mark.chaos
@seeded(SEED, int(os.environ.get("EXAMPLES", 150)))
@given(WORKFLOWS, faults(cancel=True))
def test_run_with_faults_raises_no_false_alarm_on_a_sound_workflow(tree, schedule):
    call, options = as_a_user_would(tree)
    assert asyncio.run(run_with_faults(call, schedule, **options)).state in ("done", "error")


def test_a_run_is_recovered_when_its_owner_dies_between_claiming_it_and_running_it():
    faults = ("crash at point 3", "crash at point 6", "answer at point 0", "crash at point 2")
    counts = simulate(Group((Step(), Step(reconciles=True))), Schedule(faults))
    assert (counts["crash"], counts["ended done"]) == (3, 1)


def test_a_race_that_a_former_owner_saw_end_may_end_otherwise_for_the_next():
    faults = ("crash at point 3", "crash at point 3", "crash at point 7", "takeover at point 8")
    schedule = Schedule(faults, pauses=(0, 1), picks=(1,), company=(Race((Step(), Sleep(seconds=1))),))
    counts = simulate(Series((Step(), Request())), schedule)
    assert (counts["takeover"], counts["ended done"]) == (1, 2)


def test_a_delayed_sync_step_that_has_lost_its_race_is_not_started():
    late = Series((Step(effect="none", is_sync=True), Step()))
    tree = Race((Request(), Race((Request(), Request(timeout=1), late))))
    faults = ("crash at point 0", "crash at point 3", "crash at point 11", "delay step 2 by 1")
    company = (Catch((Step(reconciles=True, refusals=1), Step())),)
    assert simulate(tree, Schedule(faults=faults, pauses=(0,), picks=(0,), stays=True, company=company))["delay"]


def test_a_stop_that_a_cancellation_follows_at_once_drops_no_ticket_that_the_clean_up_takes():
    crashes = ("crash at point 5", "crash at point 5", "crash at point 9")
    faults = (*crashes, "stop at point 0", "cancel at point 0", "delay step 1 by 1")
    tree = Race((Step(), Step(reconciles=True, limiters=("paced",))))
    assert simulate(tree, Schedule(faults, pauses=(0,), picks=(0,)))["ended cancelled"] == 1


def test_a_failed_run_whose_owner_dies_just_after_recording_a_cancellation_is_recovered():
    faults = ("answer at point 0", "answer at point 0", "cancel at point 3", "crash at point 9")
    counts = simulate(Series((Step(), Step(is_broken=True))), Schedule(faults, pauses=(0,), picks=(0,)))
    assert (counts["crash"], counts["ended cancelled"]) == (1, 1)

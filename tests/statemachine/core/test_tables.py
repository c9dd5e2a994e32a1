"""The tables that the core decides by, checked in every cell."""

import itertools

import pytest

import jalon
from jalon.journal.format import entries as e
from jalon.statemachine.core.state import history, recovery
from jalon.statemachine.core.state.records import StepRecord

BOOLS = (False, True)


def test_every_kind_of_entry_but_the_first_has_a_rule_in_the_fold():
    assert set(history._RULES) == set(e._KINDS) - {e.RunCreated}


@pytest.mark.parametrize("status", ["open", "ready", "lifted"])
@pytest.mark.parametrize("has_reconcile", BOOLS)
def test_a_once_step_that_may_have_applied_is_never_simply_run_again(status, has_reconcile):
    record = StepRecord(e.StepStarted("/", 0, "pay", "once", "key", "digest", e.NULL), status)
    assert recovery.next_action(record, "once", is_unsettled=True, has_reconcile=has_reconcile) == "reconcile"


@pytest.mark.parametrize("error", [ValueError(), jalon.OutcomeUnknown(), jalon.NotApplied(), None])
def test_an_attempt_of_a_once_step_leads_straight_to_another_only_if_it_was_not_applied(error):
    endings = ["raised"] if error else ["interrupted", "timed out"]
    for how, is_halted, has_reconcile in itertools.product(endings, BOOLS, BOOLS):
        verdict = recovery.after_attempt(
            how, error, "once", is_halted=is_halted, has_retries=True, has_reconcile=has_reconcile
        )
        assert (verdict in ("fail", "void", "retry or doubt")) == isinstance(error, jalon.NotApplied), (how, verdict)

"""What to do about a step that has no result. A step runs again unasked only where these two tables say so.

Their columns are the step's effect. `operations/step_runner.py` carries their decisions out, or opens a doubt.
"""

import signal
from typing import Final, Literal

from jalon.journal.format.entries import Effect
from jalon.statemachine.core.errors import NotApplied, OutcomeUnknown
from jalon.statemachine.core.state.records import StepRecord

# From the least strict to the most.
EFFECTS: Final[tuple[Effect, ...]] = ("none", "idempotent", "once")

# `retry` is a new attempt, which waits for its time and doesn't start in a stopped or cancelled scope. `repeat` settles
# an earlier attempt, so it starts even there. `reconcile` asks the step's reconcile or, if it has none, a person.
# `recheck` asks the reconcile where a retry would have started.
NextAction = Literal["await answer", "retry", "repeat", "reconcile", "recheck"]
_NEXT: Final[dict[str, tuple[NextAction, NextAction, NextAction]]] = {
    # What is recorded    none            idempotent      once
    "in doubt":          ("await answer", "await answer", "await answer"),
    "no outcome":        ("retry",        "repeat",       "reconcile"),
    "may have applied":  ("retry",        "retry",        "reconcile"),
    "failure lifted":    ("retry",        "retry",        "recheck"),
    "not applied":       ("retry",        "retry",        "retry"),
}  # fmt: skip

# `fail` sets a time for a retry if the step's policy has one left, and `fail for good` never does. `void` records that
# the attempt doesn't count. `leave open` records nothing, so the table above applies next.
Verdict = Literal["fail", "fail for good", "retry or doubt", "doubt", "reconcile", "void", "leave open"]
_AFTER_ATTEMPT: Final[dict[str, tuple[Verdict, Verdict, Verdict]]] = {
    # How it ended                none          idempotent        once
    "interrupted":               ("void",       "leave open",     "leave open"),
    "timed out":                 ("fail",       "retry or doubt", "reconcile"),
    "raised during a stop":      ("leave open", "leave open",     "leave open"),
    "raised OutcomeUnknown":     ("fail",       "retry or doubt", "doubt"),
    "raised NotApplied":         ("fail",       "fail",           "fail"),
    "raised, no retries":        ("fail",       "fail",           "fail"),
    "raised, has a reconcile":   ("fail",       "fail",           "reconcile"),
    "raised, has no reconcile":  ("fail",       "fail",           "fail for good"),
}  # fmt: skip


def stricter(one: Effect, other: Effect) -> Effect:
    return max(one, other, key=EFFECTS.index)


def next_action(record: StepRecord, effect: Effect, *, is_unsettled: bool, has_reconcile: bool) -> NextAction:
    """For a step that is recorded, and has neither finished nor failed for good."""
    if record.doubt:
        row = "in doubt"
    elif record.status == "open":
        row = "no outcome"
    elif is_unsettled:
        row = "may have applied"
    elif record.status == "lifted" and record.intent.attempt and has_reconcile:
        row = "failure lifted"
    else:
        row = "not applied"
    return _NEXT[row][EFFECTS.index(effect)]


def after_attempt(
    how: str, error: object, effect: Effect, *, is_halted: bool, has_retries: bool, has_reconcile: bool
) -> Verdict:
    """For an attempt that did not return: it was `interrupted`, `timed out`, or `raised` this error."""
    # Ctrl-C reaches a step's subprocess too, at times before it reaches us.
    got_ctrl_c = effect == "once" and getattr(error, "returncode", None) == -signal.SIGINT
    if how != "raised":
        row = how
    elif got_ctrl_c or (is_halted and not isinstance(error, NotApplied)):
        # The stop may be what made it raise.
        row = "raised during a stop"
    elif isinstance(error, OutcomeUnknown):
        row = "raised OutcomeUnknown"
    elif isinstance(error, NotApplied):
        row = "raised NotApplied"
    elif not has_retries:
        row = "raised, no retries"
    else:
        row = "raised, has a reconcile" if has_reconcile else "raised, has no reconcile"
    return _AFTER_ATTEMPT[row][EFFECTS.index(effect)]

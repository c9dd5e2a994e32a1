"""Searching runs by their labels, which are worked out when they are shown and so are in no index."""

import functools
import itertools
from typing import get_args

from msgspec.structs import replace

from jalon.journal import search
from jalon.journal.format.entries import Reason, State
from jalon.journal.queries.listing import Filter, Standing
from jalon.statemachine.core.state.decisions import INTERRUPTED
from jalon.statemachine.core.views.run import shown_status


@functools.cache
def _labels() -> list[tuple[Standing, str]]:
    """Each standing that a run can have, with its state and label as whole words between spaces."""
    found = []
    states = [(state, None) for state in get_args(State)] + [("error", reason) for reason in get_args(Reason)]
    for (state, reason), flags in itertools.product(states, itertools.product((False, True), repeat=5)):
        it = Standing(state, reason, *flags)
        for requests in (1, 2) if it.has_requests else (0,):
            served = " " * it.is_served
            shown, _, label, _ = shown_status(
                state, reason, it.is_owned, requests, it.is_due, served, "", it.has_cancel
            )
            found.append((it, f" {shown} {search.fold(label.replace('for 2 ', 'for '))}"))
    return found


def with_labels(wanted: Filter, now: int) -> Filter:
    """A label is found by whole words, or a search for someone called Don would find every run that is done."""
    terms = [term for term in search.terms_of(wanted.text) if search.fold(term).strip()]
    found = {term: list({standing for standing, words in _labels() if search.fold(term) in words}) for term in terms}
    return replace(
        wanted,
        labelled={term: them for term, them in found.items() if them},
        now=now,
        is_cause_interruption=wanted.cause == search.cause_of(INTERRUPTED.message),
    )

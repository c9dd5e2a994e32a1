"""Hypothesis strategies for workflows and for what befalls them."""

from hypothesis import strategies as st
from properties.nodes import Catch, Child, Embed, Finally, Group, Race, Raise, Request, Series, Sleep, Stages, Step
from properties.simulation import Schedule

from jalon.statemachine.testing.faults import draw_schedules


def weighted(*choices):
    """`one_of` drops repeats, so it can't prefer one choice. Shrinking moves towards the first."""
    return st.sampled_from([strategy for weight, strategy in choices for _ in range(weight)]).flatmap(lambda it: it)


_SELDOM = st.sampled_from([False] * 5 + [True])
_KINDS = st.sampled_from(["approval", "question", "signal"])
_EMBEDS = st.sampled_from(["gather", "task group", "as completed", "first", "timeout"])
_SECONDS = st.sampled_from([1, 4, 10, 3600])

STEPS = st.builds(
    Step,
    effect=st.sampled_from(["once", "once", "idempotent", "none"]),
    reconciles=st.booleans(),
    is_sync=_SELDOM,
    refusals=st.sampled_from([0, 0, 0, 1, 2]),
    is_broken=_SELDOM,
    lock=st.sampled_from([None, None, None, "lock"]),
    timeout=st.sampled_from([None] * 5 + [3]),
    declares=st.booleans(),
    reports=_SELDOM,
    limiters=st.sampled_from([()] * 6 + [("single",), ("paced",), ("keyed",), ("single", "paced"), ("paced", "keyed")]),
)
LEAVES = weighted(
    (9, STEPS),
    (3, st.builds(Request, _KINDS, st.sampled_from(["yes", "yes", "no"]), st.none() | _SECONDS, st.booleans())),
    (1, st.builds(Request, _KINDS, st.none(), _SECONDS)),
    (2, st.builds(Sleep, _SECONDS)),
    (1, st.just(Raise())),
)


def branchings(part):
    """The nodes that hold other nodes, each with its weight. A new kind of node gets a line here."""
    several = st.lists(part, min_size=2, max_size=3).map(tuple)
    return weighted(
        (3, st.builds(Series, several, st.booleans())),
        (3, st.builds(Group, several, st.sampled_from([None, 1, 2]), st.booleans())),
        (3, st.builds(Stages, several, st.booleans(), st.booleans())),
        (3, st.builds(Race, several)),
        (5, st.builds(Embed, several, _EMBEDS, st.sampled_from([1, 3, 8]))),
        (2, st.builds(Catch, st.tuples(part, part))),
        (1, st.builds(Finally, st.tuples(part, STEPS))),
        (1, st.builds(Child, st.tuples(part), st.none() | st.integers(0, 3))),
        (2, st.builds(Child, st.tuples(part), st.none(), st.just(True))),
        # A budget that its steps are sure to strain.
        (2, st.builds(Child, st.tuples(st.builds(Series, st.tuples(STEPS, STEPS, part))), st.integers(1, 2))),
    )


def _trees(depth):
    return branchings(weighted((3, LEAVES), (2, _trees(depth - 1))) if depth > 1 else LEAVES)


WORKFLOWS = _trees(3)

_FAULTS = ["crash"] * 22 + ["answer"] * 5 + ["stop", "deploy", "failed write", "delay"] * 3
_FAULTS += ["outage", "drain", "takeover"] * 2 + ["cancel"]
SCHEDULES = st.builds(
    Schedule,
    faults=draw_schedules(_FAULTS, st.sampled_from([None] * 6 + [1, 2, 3]), st.integers(0, 11), 4, 16).map(tuple),
    pauses=st.lists(st.sampled_from([0, 0, 0.5, 1, 2, 7]), min_size=1, max_size=5).map(tuple),
    picks=st.lists(st.integers(0, 5), min_size=1, max_size=4).map(tuple),
    stays=st.booleans(),
    retries_failure=st.booleans(),
    is_exclusive=_SELDOM,
    is_served=st.sampled_from([False, False, True]),
    commits=st.sampled_from([(), ("inline",)]) | st.lists(st.sampled_from(["inline", "late"]), max_size=4).map(tuple),
    refused_threads=st.sampled_from([0, 0, 1, 3]),
    company=st.just(()) | st.lists(_trees(1), max_size=2).map(tuple),
)

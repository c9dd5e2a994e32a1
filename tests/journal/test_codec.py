"""Properties of stored values, over generated data."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jalon.journal.errors import Unstorable
from jalon.journal.values.canonical import digest, only_adds_defaults, plain, to_json
from jalon.journal.values.codec import JSON


def trees(leaves, keys):
    return st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=15)


PLAIN = trees(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(), st.text()
)
WILD_TEXT = st.text(st.characters(exclude_categories=()))
WILD = trees(
    st.floats() | st.decimals() | st.datetimes() | st.binary() | WILD_TEXT | st.integers(), WILD_TEXT | st.integers()
)
properties = settings(deadline=None, max_examples=200, database=None)


def shuffled(value, chance):
    if isinstance(value, dict):
        return {key: shuffled(value[key], chance) for key in chance.sample(list(value), len(value))}
    return [shuffled(item, chance) for item in value] if isinstance(value, list) else value


@properties
@given(PLAIN)
def test_plain_data_comes_back_as_it_went_in(value):
    data, live = JSON.store(value)
    assert repr(live) == repr(JSON.load(data)) == repr(value)


@properties
@given(WILD)
@pytest.mark.chaos
def test_anything_else_comes_back_whole_or_is_refused(value):
    try:
        data, _ = JSON.store(value)
    except Unstorable as refusal:
        assert str(refusal)
    else:
        assert repr(JSON.load(data)) == repr(value)


@properties
@given(PLAIN, st.integers())
def test_a_digest_does_not_depend_on_the_order_of_keys(value, seed):
    assert digest(to_json(plain(value))) == digest(to_json(plain(shuffled(value, random.Random(seed)))))


@properties
@given(PLAIN, PLAIN)
def test_an_approval_of_one_subject_never_passes_for_another(shown, other):
    assert only_adds_defaults(shown, other, other) <= (shown == other)

import copy
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jalon.journal.values.diff import changes_between, rebuild, whole

encode = msgspec.json.encode
# Few and long, so that parts recur and are worth describing rather than storing again.
TEXTS = st.lists(st.sampled_from(["a" * 70, 'é"\\' * 30, "😀", "b"]), max_size=4).map("".join)
VALUES = st.recursive(
    TEXTS | st.sampled_from([None, True, 1, 1.0, 0.0, -0.0, 2**70]),
    lambda parts: st.lists(parts, max_size=6) | st.dictionaries(st.sampled_from("abcde"), parts),
    max_leaves=12,
)


def edited(value, draw):
    if isinstance(value, dict):
        pairs = draw(st.permutations([*value.items(), (draw(st.sampled_from("axy")), 1)]))
        return {key: edited(part, draw) for key, part in pairs if draw(st.integers(0, 5))}
    if isinstance(value, list):
        parts = [edited(part, draw) for part in value if draw(st.integers(0, 5))]
        parts.insert(draw(st.integers(0, len(parts))), draw(TEXTS))
        return parts
    if draw(st.integers(0, 2)):
        return value
    return value[draw(st.integers(0, 80)) :] + draw(TEXTS) if isinstance(value, str) else draw(VALUES)


@settings(deadline=None, derandomize=True, max_examples=150)
@given(VALUES, st.data())
def test_changes_give_back_the_very_bytes(value, data):
    padded = {"value": value, "padding": "p" * 2000}
    old, new = encode(padded), encode(padded | {"value": edited(value, data.draw)})
    assert rebuild([whole(old), changes_between(old, new)]) == new


ITEMS = [f"item {number} " * 10 for number in range(500)]
BIG = {"list": ITEMS, "text": "".join(ITEMS), "dict": dict.fromkeys(ITEMS, 0), "zeros": [0] * 5000}


@pytest.mark.parametrize(
    ("key", "new"),
    [
        ("list", [*ITEMS, "new"]),
        ("list", ["new", *ITEMS]),
        ("list", [*ITEMS[1:], "new"]),
        ("list", [ITEMS[-1], *ITEMS[:-1]]),
        ("list", ["edited", *ITEMS[1:250], *ITEMS[251:], "new"]),
        ("zeros", [1, *[0] * 4999, 0, 1]),
        ("text", BIG["text"] + "more"),
        ("text", "turn 2" + BIG["text"][3:] + "more"),
        ("text", BIG["text"][100:] + "more"),
        ("text", BIG["text"].replace("item 250", "edited", 1)),
        ("dict", BIG["dict"] | {"new": 1, ITEMS[7]: 1}),
        ("dict", {"new": 1} | BIG["dict"]),
        ("dict", dict.fromkeys([*ITEMS[1:], ITEMS[0]], 0)),
    ],
    ids=lambda value: value if value in list(BIG) else "",
)
def test_a_small_edit_deep_in_large_data_is_stored_small(key, new):
    before = {"deep": [{"deeper": BIG}]}
    after = copy.deepcopy(before)
    after["deep"][0]["deeper"][key] = new
    found = changes_between(encode(before), encode(after))
    assert len(found) < 500, json.loads(bytes(found))
    assert rebuild([whole(encode(before)), found]) == encode(after)

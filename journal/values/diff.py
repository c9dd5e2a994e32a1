"""The difference between two JSON documents, as changes that turn the first into exactly the second.

JSON Patch would not do: it can't add to a string, and it keeps neither the order of keys nor `1.0` apart
from `1`. Here parts are compared as the bytes that were stored.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Final

import msgspec
from msgspec import Raw, Struct

_Place = tuple[str | int, ...]

# A part this short is cheaper to store again than to describe.
_SHORT_BYTES: Final = 64
# A piece of text this long is likely to occur in only one place.
_PIECE_CHARACTERS: Final = 256
_MAX_TEXT_SPLITS: Final = 4


class _Change(Struct, tag_field="op", tag=str.lower, omit_defaults=True):
    at: _Place


class Put(_Change):
    """Set a value. A new key goes last, unless it has an `index`."""

    value: Raw
    index: int | None = None


class Drop(_Change):
    """Remove a key."""


class Splice(_Change):
    """Replace the items or characters from `start` up to `end`."""

    start: int
    end: int
    value: Raw


_encode: Final = msgspec.json.Encoder().encode
_decode: Final = msgspec.json.Decoder().decode
_decode_changes: Final = msgspec.json.Decoder(list[Put | Drop | Splice]).decode
_split_object: Final = msgspec.json.Decoder(dict[str, Raw]).decode
_split_list: Final = msgspec.json.Decoder(list[Raw]).decode


def whole(document: bytes) -> Raw:
    """Return changes that produce `document`, whatever came before."""
    return Raw(_encode([Put((), Raw(document))]))


def changes_between(old: bytes, new: bytes) -> Raw:
    return Raw(_encode(_compare((), old, new)))


def rebuild(steps: Iterable[Raw]) -> bytes:
    """Apply each list of changes in turn, and return the document. The first list must come from `whole`."""
    holder: list[Any] = [None]
    for step in steps:
        for change in _decode_changes(step):
            parent, (*way, last) = holder, (0, *change.at)
            for key in way:
                parent = parent[key]
            _apply(change, parent, last)
    return _encode(holder[0])


def _apply(change: Put | Drop | Splice, parent: Any, key: Any) -> None:
    if isinstance(change, Drop):
        del parent[key]
    elif isinstance(change, Splice):
        parent[key] = parent[key][: change.start] + _decode(change.value) + parent[key][change.end :]
    else:
        later = [] if change.index is None else list(parent)[change.index :]
        parent[key] = _decode(change.value)
        for moved in later:
            parent[moved] = parent.pop(moved)


def _compare(at: _Place, old: bytes, new: bytes) -> Sequence[_Change]:
    if old == new:
        return []
    compare = _BY_FIRST_BYTE.get(new[:1]) if old[:1] == new[:1] and len(new) > _SHORT_BYTES else None
    changes = list(compare(at, old, new)) if compare else None
    return changes if changes is not None and len(_encode(changes)) < len(new) else [Put(at, Raw(new))]


def _compare_objects(at: _Place, old_data: bytes, new_data: bytes) -> Iterator[_Change]:
    old, new = _split_object(old_data), _split_object(new_data)
    keys = list(new)
    anchors = [index for _, index in _anchors(list(old), keys)]
    staying = {keys[index] for index in anchors}
    yield from (Drop((*at, key)) for key in old if key not in staying)
    for index, key in enumerate(keys):
        if key in staying:
            yield from _compare((*at, key), bytes(old[key]), bytes(new[key]))
        else:
            yield Put((*at, key), new[key], index if anchors and index < anchors[-1] else None)


def _compare_lists(at: _Place, old_data: bytes, new_data: bytes) -> Iterator[_Change]:
    old, new = (list(map(bytes, _split_list(data))) for data in (old_data, new_data))
    start, kept = _common_ends(old, new)
    old, new = old[start : len(old) - kept], new[start : len(new) - kept]
    was = now = 0
    for was_end, now_end in [*_anchors(old, new), (len(old), len(new))]:
        # Between two items that stay, the others are taken to have been edited in place.
        paired = min(was_end - was, now_end - now)
        for offset in range(paired):
            yield from _compare((*at, start + now + offset), old[was + offset], new[now + offset])
        if was_end - was != now_end - now:
            first, added = start + now + paired, [Raw(item) for item in new[now + paired : now_end]]
            yield Splice(at, first, first + was_end - was - paired, Raw(_encode(added)))
        was, now = was_end + 1, now_end + 1


def _compare_texts(at: _Place, old_data: bytes, new_data: bytes) -> Iterator[_Change]:
    old, new = _decode(old_data), _decode(new_data)
    # Text such as the tail of a log loses its beginning as it grows.
    if (lost := old.find(new[:_SHORT_BYTES])) > 0 and new.startswith(old[lost:]):
        yield Splice(at, 0, lost, Raw(b'""'))
        old = old[lost:]
    yield from _splices(at, 0, old, new, _MAX_TEXT_SPLITS)


def _splices(at: _Place, offset: int, old: str, new: str, splits: int) -> Iterator[_Change]:
    """A text edited in several places is split at a piece of its middle that is still there."""
    start, kept = _common_ends(old, new)
    offset, old, new = offset + start, old[start : len(old) - kept], new[start : len(new) - kept]
    was = len(old) // 2
    piece = old[was : was + _PIECE_CHARACTERS]
    if splits and len(piece) == _PIECE_CHARACTERS and (now := new.find(piece)) >= 0:
        # The later part is changed first, so that the offsets in the earlier one stay valid.
        yield from _splices(at, offset + was, old[was:], new[now:], splits - 1)
        yield from _splices(at, offset, old[:was], new[:now], splits - 1)
    elif old or new:
        yield Splice(at, offset, offset + len(old), Raw(_encode(new)))


_BY_FIRST_BYTE: Final = {b"{": _compare_objects, b"[": _compare_lists, b'"': _compare_texts}


def _common_ends(old: Sequence[object], new: Sequence[object]) -> tuple[int, int]:
    """The lengths of the common beginning and end, which don't overlap."""
    most = min(len(old), len(new))
    if old[:most] == new[:most]:
        return most, 0
    start = bisect_left(range(1, most + 1), True, key=lambda size: old[:size] != new[:size])
    return start, bisect_left(range(1, most - start + 1), True, key=lambda size: old[-size:] != new[-size:])


def _anchors(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[tuple[int, int]]:
    """The old and new indexes of the most items that occur once in each and keep their order.

    This is patience sorting, since difflib takes quadratic time when every other item has changed.
    """
    in_old, in_new = Counter(old), Counter(new)
    places = {item: index for index, item in enumerate(old) if in_old[item] == in_new[item] == 1}
    piles: list[tuple[int, int]] = []
    before: dict[tuple[int, int], tuple[int, int] | None] = {}
    for pair in ((places[item], index) for index, item in enumerate(new) if item in places):
        pile = bisect_left(piles, pair)
        before[pair] = piles[pile - 1] if pile else None
        piles[pile : pile + 1] = [pair]
    found = piles[-1:]
    while found and (earlier := before[found[-1]]):
        found.append(earlier)
    return found[::-1]

"""Pages of a list."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Slice(NamedTuple):
    """One page of a list, counted from 1."""

    items: Sequence[Any]
    number: int
    has_more: bool


def slice_of(items: Sequence[Any], number: int | None, size: int) -> Slice:
    """The last page, unless another is asked for."""
    last = max(-(-len(items) // size), 1)
    number = min(number or last, last)
    return Slice(items[(number - 1) * size : number * size], number, number < last)

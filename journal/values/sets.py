"""Sets that iterate in the same order in every process, so that workflow code replays deterministically."""

from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from typing import Any, Final
from uuid import UUID

from jalon.journal.values.canonical import class_name, fields_of, is_model, plain, to_json

# The hash of almost anything else, text above all, changes from one process to the next.
_FIXED_HASHES: Final = frozenset({int, bool, float, Decimal, UUID})
_GIVING_A_SET: Final = (
    "__and__", "__or__", "__sub__", "__xor__", "__rand__", "__ror__", "__rsub__", "__rxor__",
    "copy", "difference", "intersection", "symmetric_difference", "union",
)  # fmt: skip


def needs_order(items: Collection[Any]) -> bool:
    """Whether a set's order could vary between processes. An empty one counts, since the workflow may add to it."""
    return not items or not _FIXED_HASHES.issuperset(map(type, items))


def in_order(items: Iterable[Any]) -> list[Any]:
    listed = list(items)
    if {*map(type, listed)} in ({str}, {int}):
        return sorted(listed)
    return sorted(listed, key=lambda it: (to_json(plain(it, otherwise=class_name)), class_name(it), _secrets_in(it)))


def _secrets_in(item: Any) -> list[str]:
    """List the secrets in an item, to order the items by: every secret has the same masked JSON."""
    if hasattr(item, "get_secret_value"):
        return [repr(item.get_secret_value())]
    kind: type = type(item)
    is_record = is_model(kind) or fields_of(kind)
    parts = getattr(item, "__dict__", {}).values() if is_record else item if isinstance(item, tuple) else ()
    return [secret for part in parts for secret in _secrets_in(part)]


class SortedSet(set[Any]):
    __slots__ = ("_to_pop",)

    def __iter__(self) -> Iterator[Any]:
        return iter(in_order(super().__iter__()))

    def __repr__(self) -> str:
        return f"{{{', '.join(map(repr, self))}}}" if self else "set()"

    def pop(self) -> Any:
        # The items are sorted once, not at each pop. Any that are added meanwhile are popped after them.
        while self:
            self._to_pop: list[Any] = getattr(self, "_to_pop", None) or list(self)[::-1]
            if (first := self._to_pop.pop()) in self:
                self.remove(first)
                return first
        return super().pop()


class SortedFrozenset(frozenset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(in_order(super().__iter__()))

    def __repr__(self) -> str:
        return f"frozenset({SortedSet(self) or ''})"


SORTED: Final[dict[type, type]] = {set: SortedSet, frozenset: SortedFrozenset}
UNSORTED: Final = {kind: base for base, sorted_kind in SORTED.items() for kind in (base, sorted_kind)}


def make_set(base: type, items: Collection[Any]) -> Any:
    return (SORTED[base] if needs_order(items) else base)(items)


def _staying_sorted(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        result = method(*operands)
        return SORTED[type(result)](result) if type(result) in SORTED else result

    return call


for _base, _kind in SORTED.items():
    for _name in _GIVING_A_SET:
        setattr(_kind, _name, _staying_sorted(getattr(_base, _name)))

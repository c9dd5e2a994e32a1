"""Telling apart two arguments, or two subjects of an approval, whose JSON is the same.

The comparison ignores what a change of code may freely add, and the attributes that a class computes by itself. Its
output goes into stored digests, so it is part of the journal's format.
"""

from collections.abc import Container
from typing import Any, Final

from jalon.journal.errors import Unstorable
from jalon.journal.values.canonical import class_name, fields_of, is_default, is_model, to_json
from jalon.journal.values.conversions import conversion_of
from jalon.journal.values.notes import NO_NOTE, Comparer, made_afresh
from jalon.journal.values.objects import EXTRA, FIELDS_SET, MISSING, Layout, attributes, is_alike, record_layout

_EMPTY_WHEN_FALSE: Final = (type(None), bool, int, float, str, list, dict, set, frozenset, tuple)


class Identifier(Comparer):
    """With `fields_only` it constructs no object, since the constructor of a method's `self` may open a connection."""

    def __init__(self, *, fields_only: bool = False) -> None:
        super().__init__()
        self._fields_only = fields_only

    def is_same_object(self, given: Any, kept: Any) -> bool:
        # Such an object can't be described, and the state of a client differs from one process to the next.
        return True

    def describe_object(self, kind: type, value: Any) -> Any:
        named: dict[str, Any] = {"is": kind.__name__}
        try:
            if layout := record_layout(kind):
                return named | self.of_record(value, MISSING, layout)
            if conversion := conversion_of(kind):
                parts = self.describe(conversion.encode(value))
                return named | {"of": sorted(parts, key=to_json) if kind is dict else parts}
        except Unstorable:
            pass
        return {"is": class_name(value)}

    def patch(self, given: Any, kept: Any, layout: Layout, but: Container[str] = ()) -> dict[str, Any]:
        ours = attributes(given, layout)
        theirs = {} if kept is MISSING else attributes(kept, layout)
        fields_set = ours.pop(FIELDS_SET, None)
        stated = layout.shown | layout.required | (fields_set or set()) | {EXTRA}
        notes = {
            name: self.note(item, theirs.get(name, MISSING))
            for name, item in ours.items()
            if name in stated and not _is_at_default(type(given), name, item)
        }
        if (others := ours.keys() - stated) and not self._fields_only:
            notes |= self._of_hidden(given, layout, {name: ours[name] for name in others})
        patch = {"fields": {name: note for name, note in notes.items() if note is not NO_NOTE}}
        return patch if fields_set is None else patch | {"set": sorted(fields_set)}

    def _of_hidden(self, given: Any, layout: Layout, hidden: dict[str, Any]) -> dict[str, Any]:
        """Describe the hidden attributes that the program set. One that the class computes may come from the clock."""
        made = attributes(made_afresh(given, layout), layout)
        return {
            name: self.describe(item)
            for name, item in hidden.items()
            if name not in made or (_is_constant(type(given), name, made[name]) and not is_alike(item, made[name]))
        }


def _is_constant(kind: Any, name: str, item: Any) -> bool:
    return (type(item) in _EMPTY_WHEN_FALSE and not item) or _is_at_default(kind, name, item)


def _is_at_default(kind: Any, name: str, item: Any) -> bool:
    if name == EXTRA:
        return not item
    if is_model(kind):
        field = kind.model_fields.get(name) or kind.__private_attributes__.get(name)
        is_empty = field and field.default_factory in _EMPTY_WHEN_FALSE
        default = field.default_factory() if is_empty else getattr(field, "default", MISSING)
    else:
        default = next((field.default for field in fields_of(kind) or () if field.attribute == name), MISSING)
    return is_default(item, default) and is_alike(item, default)

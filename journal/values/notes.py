"""Notes: what a value holds that reading its JSON would not give back. They are stored beside that JSON.

A note is either a patch for what was read, or a description of a whole value to put in its place.

    patch        {"at": {index or key: note}}
                 {"fields": {name: note}, "hidden": {name: description}, "gone": [name], "set": [name]}
    description  a JSON scalar, or a list of descriptions
                 {"is": class, "in": module, "of": description}, by the class's conversion
                 {"is": class, "in": module, "json": JSON, ...patch}, a record that can be read from its JSON
                 {"is": class, "in": module, "parts": {name: description}, ...patch}, one that can't

These forms are part of the journal's format.
"""

import math
from collections.abc import Container
from contextlib import suppress
from typing import Any, Final

import msgspec

from jalon.journal.errors import Unstorable
from jalon.journal.values.canonical import SCALARS, cannot_store, class_name, encode, plain, to_json
from jalon.journal.values.classes import ClassScope
from jalon.journal.values.conversions import BUILT_IN, conversion_of, stored_class
from jalon.journal.values.fitting import JsonReader
from jalon.journal.values.objects import (
    EXTRA,
    FIELDS_SET,
    MISSING,
    Layout,
    assemble,
    attributes,
    is_alike,
    record_layout,
    set_attribute,
)
from jalon.journal.values.sets import UNSORTED, needs_order
from jalon.journal.values.shapes import Shape, shape_of

NO_NOTE: Final[Any] = object()


def read_back(shape: Shape, data: bytes, *, only_one: bool = False) -> Any:
    """Load our own JSON without its notes. Return MISSING if that fails."""
    try:
        if shape.decoder:
            return shape.decoder.decode(data)
        return JsonReader(only_one=only_one).read(shape, msgspec.json.decode(data))
    except Exception:  # Ambiguous, or whatever a user's validator raises.
        return MISSING


def label_of(key: object) -> str:
    return key if type(key) is str else to_json(plain(key, otherwise=class_name)).decode()


class Comparer:
    """Walks a value and what was read from its JSON side by side. A subclass says what to note of records."""

    def __init__(self) -> None:
        # The records that the walk is inside, which an attribute may refer back to.
        self._inside: dict[tuple[int, int], object] = {}

    def note(self, given: Any, kept: Any) -> Any:
        kind: Any = type(given)
        if kind in SCALARS:
            return NO_NOTE if kind is type(kept) and given == kept else given
        if (id(given), id(kept)) in self._inside:
            return NO_NOTE
        if (kind := stored_class(kind)) is not stored_class(type(kept)):
            return self.describe(given)
        if kind is dict and is_alike(list(given), list(kept)):
            return self._of_items(zip(map(label_of, given), given.values(), kept.values(), strict=True))
        if (kind is list or issubclass(kind, tuple)) and len(given) == len(kept):
            return self._of_items(zip(map(str, range(len(given))), given, kept, strict=True))
        if layout := record_layout(kind):
            return self.of_record(given, kept, layout) or NO_NOTE
        return NO_NOTE if kind not in (list, dict) and self._is_whole(kind, given, kept) else self.describe(given)

    def _of_items(self, items: Any) -> Any:
        notes = {label: note for label, given, kept in items if (note := self.note(given, kept)) is not NO_NOTE}
        return {"at": notes} if notes else NO_NOTE

    def _is_whole(self, kind: type, given: Any, kept: Any) -> bool:
        if kind is float:
            return is_alike(given, kept)
        if kind in UNSORTED and needs_order(given):
            return False
        if conversion := conversion_of(kind):
            with suppress(Unstorable):
                return self.note(conversion.encode(given), conversion.encode(kept)) is NO_NOTE
        return self.is_same_object(given, kept)

    def of_record(self, given: Any, kept: Any, layout: Layout, but: Container[str] = ()) -> dict[str, Any]:
        self.refuse_cycle(given)
        self._inside[id(given), id(kept)] = given, kept
        try:
            patch = self.patch(given, kept, layout, but)
        finally:
            del self._inside[id(given), id(kept)]
        return {key: part for key, part in patch.items() if part or key == "set"}

    def refuse_cycle(self, record: Any) -> None:
        if any(id(record) == outer for outer, _ in self._inside):
            raise Unstorable(f"the {class_name(record)} contains itself. Refer to it by an id")

    def is_same_object(self, given: Any, kept: Any) -> bool:
        return is_alike(given, kept, dict(self._inside))

    def describe(self, value: Any) -> Any:
        kind = stored_class(type(value))
        if kind in SCALARS or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return list(map(self.describe, value))
        return self.describe_object(kind, value)

    def describe_object(self, kind: type, value: Any) -> Any:
        raise NotImplementedError

    def patch(self, given: Any, kept: Any, layout: Layout, but: Container[str] = ()) -> dict[str, Any]:
        raise NotImplementedError


class NoteWriter(Comparer):
    """Writes the notes to store. With no `scope`, the reader is unknown, so class names are not checked."""

    def __init__(self, scope: ClassScope | None) -> None:
        super().__init__()
        self._scope = scope
        self.is_readable = True

    def patch(self, given: Any, kept: Any, layout: Layout, but: Container[str] = ()) -> dict[str, Any]:
        ours, theirs = attributes(given, layout), attributes(kept, layout)
        patch: dict[str, Any] = {"fields": {}, "hidden": {}, "gone": [name for name in theirs if name not in ours]}
        if (fields_set := ours.pop(FIELDS_SET, None)) != theirs.get(FIELDS_SET):
            patch["set"] = sorted(fields_set)
        for name, item in ours.items():
            other = theirs.get(name, MISSING)
            try:
                if name in but:
                    continue
                if name not in layout.shown and name != EXTRA:
                    self._hide(patch["hidden"], name, item, other)
                elif (note := self.note(item, other)) is not NO_NOTE:
                    patch["fields"][name] = note
            except Unstorable as error:
                raise Unstorable(f"in {class_name(given)}.{name}, {error}") from None
        return patch

    def _hide(self, hidden: dict[str, Any], name: str, item: Any, other: Any) -> None:
        # It is stored even if reading gave the same value, since it may be computed from today's date.
        try:
            hidden[name] = self.describe(item)
        except Unstorable:
            # An unstorable attribute, such as a lock, is allowed if each reading creates it again.
            if not self.is_same_object(item, other):
                raise

    def describe_object(self, kind: type, value: Any) -> Any:
        layout = record_layout(kind)
        conversion = None if layout else conversion_of(kind)
        if not (layout or conversion):
            raise cannot_store(kind)
        if layout and kind is not type(value):
            # Use `Page[Item]` if the code names it, and otherwise `Page`.
            with suppress(Unstorable):
                kind = self._found(type(value))
        named = {"is": kind.__qualname__} | ({} if kind in BUILT_IN else {"in": self._found(kind).__module__})
        scope = self._scope
        self._scope = scope and (scope if kind in BUILT_IN else scope.within(kind))
        try:
            if conversion:
                return named | {"of": self.describe(conversion.encode(value))}
            assert layout
            return named | self._describe_record(kind, value, layout)
        finally:
            self._scope = scope

    def _found(self, kind: type) -> type:
        if self._scope and self._scope.find(kind.__qualname__, kind.__module__) is not kind:
            raise Unstorable(f"two classes are called {kind.__module__}.{kind.__qualname__}. Rename one")
        return kind

    def _describe_record(self, kind: type, value: Any, layout: Layout) -> dict[str, Any]:
        # Check before encoding, or each child that refers to its parent would encode all the other children too.
        self.refuse_cycle(value)
        if self._scope is None:
            self.is_readable &= _read_as(kind, to_json(plain(value))) is not MISSING
        if (kept := _read_as(kind, data := encode(value), only_one=True)) is not MISSING:
            return {"json": msgspec.Raw(data)} | self.of_record(value, kept, layout)
        parts = stated_parts(value, layout)
        described = {name: self.describe(item) for name, item in parts.items()}
        return {"parts": described} | self.of_record(value, assemble(kind, layout, parts), layout, but=parts)


def _read_as(kind: type, data: bytes, *, only_one: bool = False) -> Any:
    with suppress(Unstorable):
        if type(kept := read_back(shape_of(kind), data, only_one=only_one)) is kind:
            return kept
    return MISSING


def stated_parts(record: Any, layout: Layout) -> dict[str, Any]:
    return {name: item for name, item in attributes(record, layout).items() if name in layout.shown | layout.required}


def made_afresh(record: Any, layout: Layout) -> Any:
    """Construct a new record with the same fields, to see what hidden state its class gives it."""
    with suppress(Unstorable):
        if (made := _read_as(type(record), encode(record))) is not MISSING:
            return made
    return assemble(type(record), layout, stated_parts(record, layout))


def is_patch(note: Any) -> bool:
    return isinstance(note, dict) and "is" not in note


def apply(note: Any, kept: Any, scope: ClassScope) -> Any:
    """Apply a note to `kept`, and return the whole value. `kept` was just read, so it is changed in place."""
    if not is_patch(note):
        return build(note, scope)
    if "at" not in note:
        return _patch_record(note, kept, scope)
    if isinstance(kept, dict):
        keys: Any = {label_of(key): key for key in kept}
        items: Any = kept
    else:
        keys, items = {label: int(label) for label in note["at"]}, kept if type(kept) is list else list(kept)
    for label, inner in note["at"].items():
        items[keys[label]] = apply(inner, items[keys[label]], scope)
    return tuple.__new__(type(kept), items) if isinstance(kept, tuple) else items


def _patch_record(patch: dict[str, Any], record: Any, scope: ClassScope) -> Any:
    layout = record_layout(type(record))
    if layout is None:
        raise Unstorable(f"it was a record, and is now read as {class_name(record)}")
    found = attributes(record, layout)
    for name, note in patch.get("fields", {}).items():
        # A field that the class has since lost is passed over, as it is in the JSON.
        if name in layout.fields or name == EXTRA:
            set_attribute(record, layout, name, apply(note, found.get(name), scope))
    for name, description in patch.get("hidden", {}).items():
        # Keep what the constructor made if it is alike, since an index may share its items with the fields.
        if not is_alike(item := build(description, scope), found.get(name, MISSING)):
            set_attribute(record, layout, name, item)
    for name in found.keys() & patch.get("gone", ()):
        set_attribute(record, layout, name, MISSING)
    if "set" in patch:
        set_attribute(record, layout, FIELDS_SET, set(patch["set"]))
    return record


def build(description: Any, scope: ClassScope) -> Any:
    if isinstance(description, list):
        return [build(item, scope) for item in description]
    if not isinstance(description, dict):
        return description
    name = description["is"]
    kind = scope.find(name, description["in"]) if "in" in description else _BUILT_IN_BY_NAME[name]
    scope = scope if kind in BUILT_IN else scope.within(kind)
    layout = record_layout(kind)
    conversion = None if layout else conversion_of(kind)
    if conversion and "of" in description:
        return conversion.decode(build(description["of"], scope))
    if layout is None or "of" in description:
        raise Unstorable(f"{name} is no longer the kind of class that it was")
    if "parts" in description:
        record = assemble(kind, layout, {field: build(it, scope) for field, it in description["parts"].items()})
    elif (shape := shape_of(kind)).decoder:
        record = shape.decoder.decode(msgspec.json.encode(description["json"]))
    else:
        record = JsonReader().read(shape, description["json"])
    return _patch_record(description, record, scope)


_BUILT_IN_BY_NAME: Final = {kind.__qualname__: kind for kind in BUILT_IN}

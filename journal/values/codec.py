"""Storing and loading values by their annotations. A value that would not come back unchanged is refused.

A value is stored as the JSON that people and programs see. Whatever that JSON loses is stored beside it, as notes.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MappingProxyType, NoneType
from typing import Any, Final, TypeVar

import msgspec
from msgspec import Raw

from jalon.journal.errors import Unstorable
from jalon.journal.format.entries import NULL
from jalon.journal.values import notes as noting
from jalon.journal.values import waivers
from jalon.journal.values.canonical import check_size, class_name, digest, encode, explain, is_equal, plain, to_json
from jalon.journal.values.classes import ClassScope, check_storable
from jalon.journal.values.fitting import Fitter, JsonReader, is_json
from jalon.journal.values.format1 import seems_changed
from jalon.journal.values.identity import Identifier
from jalon.journal.values.keys import find_unknown_key
from jalon.journal.values.notes import NO_NOTE, read_back
from jalon.journal.values.objects import MISSING, clone, is_unchanged, layout_of
from jalon.journal.values.schemas import add_time_formats, schemas_of
from jalon.journal.values.shapes import Shape, decode_foreign

T = TypeVar("T")

_parse: Final = msgspec.json.Decoder().decode
_write: Final = msgspec.json.Encoder().encode
_AS_ARGUMENT: Final = Fitter(to_store=False)
_TO_STORE: Final = Fitter(to_store=True)


class Copy(msgspec.Struct, gc=False):
    """A copy of an argument. `shown` is the form that is digested, and `note` tells apart values with that form.

    If it `is_plain`, it holds nothing that its JSON lacks, and no set that needs sorting.
    """

    value: Any
    shown: Any
    note: Any = NO_NOTE
    is_plain: bool = True


def _explained(function: Callable[..., T], *args: Any) -> T:
    try:
        return function(*args)
    except Exception as error:  # A user's validator may raise anything.
        raise explain(error) from None


class Codec:
    """Stores and loads the values of one annotation. Where that is `Any`, they may hold the classes of `namespace`."""

    def __init__(self, annotation: Any = Any, namespace: Mapping[str, Any] = MappingProxyType({})) -> None:
        self.annotation = annotation
        # Values of these types always fit the annotation and are immutable, so they need no copy.
        self.kept_types = [
            kind for kind in (int, float, str, bool, NoneType) if annotation is kind or annotation is Any
        ]
        self.shape = Shape(annotation)
        self._decoder = self.shape.decoder
        self._scope = ClassScope(annotation, namespace)
        self._is_checked = False

    def check_storable(self) -> None:
        """Refuse an unstorable annotation now, before a step does its work and produces a value of it."""
        if not self._is_checked:
            check_storable(self.shape)
            self._is_checked = True

    def load(self, data: bytes | Raw, notes: bytes | Raw = NULL) -> Any:
        return waivers.waiving(self._load, data, notes)

    def _load(self, data: bytes | Raw, notes: bytes | Raw = NULL) -> Any:
        try:
            if notes is NULL or (note := _parse(notes)) is None:
                return self._decoder.decode(data) if self._decoder else JsonReader().read(self.shape, _parse(data))
            if noting.is_patch(note):
                return noting.apply(note, self._load(data), self._scope)
            value = noting.build(note, self._scope)
            # The annotation may have changed since the value was stored.
            _AS_ARGUMENT.fit(self.shape, value)
            return value
        except Exception as error:  # A user's validator may raise anything.
            raise explain(error) from None

    def load_for_caller(self, data: Raw, notes: Raw) -> Any:
        """Load for code that isn't replayed. It gets ordinary sets, or JSON if it lacks the workflow's classes."""
        if self is JSON or notes == NULL:
            return self.load(data)
        return clone(self.load(data, notes), shares=True)

    def read(self, data: bytes | Raw) -> Any:
        """Load what came from outside, where `3.0` and `"3"` may stand for 3."""
        if self._decoder and not self.shape.has_pydantic_dataclass:
            return self.reread(data)
        kept = _explained(lambda: JsonReader(strict=False).read(self.shape, _parse(data)))
        plain(kept)
        return kept

    def reread(self, data: bytes | Raw) -> Any:
        """Load outside data as format 1 did, without the validators of a pydantic dataclass."""
        if not self._decoder:
            return self.read(data)
        kept = _explained(
            lambda: msgspec.json.decode(data, type=self.annotation, dec_hook=decode_foreign, strict=False)
        )
        plain(kept)  # "nan" must not stand for a number.
        return kept

    def parse(self, data: bytes | Raw) -> Any:
        """Read what a person typed, and refuse a field that the annotation lacks as a likely mistake."""
        kept = self.read(data)
        if unknown := find_unknown_key(_parse(data), kept):
            raise Unstorable(f"`{unknown}` is not one of its fields")
        return kept

    def receive(self, data: Raw, notes: Raw, read: Callable[[Raw], Any]) -> Any:
        """Rebuild the object that a program sent if the annotation names its class. Otherwise `read` its JSON."""
        if notes != NULL and not self._takes_any_json:
            with suppress(Unstorable):
                return _TO_STORE.fit(self.shape, _explained(noting.build, _parse(notes), self._scope))
        return read(data)

    @property
    def _takes_any_json(self) -> bool:
        shapes = list(self.shape.walk())
        # `Annotated[Any, SomeClass]` names a class too.
        named = (it for it in getattr(self.annotation, "__metadata__", ()) if isinstance(it, type))
        kinds = [*(it.kind for it in shapes), *named]
        return any(it.form == "any" for it in shapes) and not any(map(layout_of, kinds))

    def record(self, value: object) -> tuple[Raw, Raw, Any]:
        """Return the JSON and the notes to record, and the value that every reader of them will get."""
        data = encode(value)
        kept = read_back(self.shape, data) if self._decoder else MISSING
        try:
            return (Raw(data), NULL, kept) if is_unchanged(value, kept) else self._record_noted(value, data, kept)
        except Exception as error:
            raise explain(error) from None

    def _record_noted(self, given: object, data: bytes, kept: Any) -> tuple[Raw, Raw, Any]:
        try:
            value = _TO_STORE.fit(self.shape, given)
        except Unstorable:
            # Its own constructor may have given a field another type than the annotation says.
            if kept is not MISSING and not seems_changed(given, kept):
                with suppress(Unstorable):
                    return self._with_notes(given, data, kept)
            raise
        # Converting it may have filled something in, and a default may be a new id each time.
        if value is not given and not is_equal(given, kept) and _parse(whole := encode(value)) != _parse(data):
            again = read_back(self.shape, whole, only_one=True)
            if kept is MISSING or not seems_changed(value, again):
                data, kept = whole, again
        return self._with_notes(value, data, read_back(self.shape, data, only_one=True) if kept is MISSING else kept)

    def _with_notes(self, value: object, data: bytes, kept: Any) -> tuple[Raw, Raw, Any]:
        if (note := noting.NoteWriter(self._scope).note(value, kept)) is NO_NOTE:
            return Raw(data), NULL, kept
        notes = check_size(_write(note))
        return Raw(data), Raw(notes), noting.apply(_parse(notes), kept, self._scope)

    def store(self, value: object) -> tuple[Raw, Any]:
        """Like `record`, for an entry that has no field for notes. A value that needs them is refused."""
        data, notes, kept = self.record(value)
        if notes is not NULL:
            raise Unstorable(f"JSON alone would not give back this {class_name(value)}")
        return data, kept

    def complete(self, data: Raw, value: object) -> tuple[Raw, Raw] | None:
        """Return the JSON and notes of a `value` that was read from `data`, or None if `data` already says it all."""
        with suppress(Unstorable):
            whole, notes, _ = self.record(value)
            if notes is not NULL or _parse(whole) != _parse(data):
                return whole, notes
        return None

    def is_same(self, recorded: tuple[bytes | Raw, Raw], now: tuple[bytes | Raw, Raw]) -> bool:
        """Whether two (JSON, notes) pairs load as the same value, allowing for a new field with a default."""
        if list(map(bytes, recorded)) == list(map(bytes, now)):
            return True
        try:
            was, value = self.load(*recorded), self.load(*now)
            if _write(plain(was)) != _write(plain(value)):
                return False
            # Format 1 kept no notes, so their absence says nothing.
            return recorded[1] == NULL or self.copy(was).note == self.copy(value).note
        except Unstorable:
            return False

    def copy(self, value: object) -> Copy:
        """Check and copy an argument. Replay computes arguments again, so they need not survive JSON."""
        if type(value) in self.kept_types:
            return Copy(value, value)
        return waivers.waiving(self._copy, value) if waivers.WAS_ACCEPTED.get() else self._copy(value)

    def _copy(self, value: object) -> Copy:
        # The workflow may have caught the refusal of a dict, and gone on to another call.
        if waivers.IS_WAIVED.get() and _AS_ARGUMENT.fit(self.shape, value) is not value:
            raise Unstorable("only a model that has been made may skip its validators")
        data = encode(value)
        kept = read_back(self.shape, data)
        try:
            return Copy(kept, kept) if self._decoder and is_unchanged(value, kept) else self._copy_noted(value, kept)
        except Exception as error:
            raise explain(error) from None

    def _copy_noted(self, given: object, kept: Any) -> Copy:
        was_read = self._decoder is not None and kept is not MISSING
        if was_read and seems_changed(given, kept):
            shown = value = clone(given)
        elif was_read:
            fitted = kept
            if not is_json(given):
                fitted = given
                with suppress(Unstorable):
                    fitted = _AS_ARGUMENT.fit(self.shape, given)
            value = clone(fitted)
            shown = value if fitted is given and self._reads_differently_each_time(given, kept) else kept
        else:
            fitted = _AS_ARGUMENT.fit(self.shape, given)
            if kept is MISSING and fitted is given and waivers.can_waive():
                # A model's digest must not depend on whether it is still valid.
                return waivers.under(waivers.IS_WAIVED, self._copy, given)
            shown = value = clone(fitted)
        return Copy(value, shown, Identifier().note(value, kept), is_plain=False)

    def _reads_differently_each_time(self, given: object, kept: Any) -> bool:
        """Whether loading the same JSON twice gives two values, as when a constructor stamps the time on a field."""
        return not is_equal(given, kept) and encode(read_back(self.shape, encode(given))) != encode(kept)

    @functools.cached_property
    def schema(self) -> Raw:
        """Its JSON Schema. Agents' recorded prompts hold this, so it must not change."""
        [schema], definitions = schemas_of([self.shape])
        return Raw(_write(schema | {"$defs": definitions} if definitions else schema))

    @functools.cached_property
    def answer_schema(self) -> Raw:
        """The JSON Schema with which a process that lacks the code can check an answer, or make a form for it."""
        schema = _parse(self.schema)
        add_time_formats(self.shape, schema, schema.get("$defs", {}), set())
        return Raw(_write(schema))


def object_schema(fields: Mapping[str, Codec]) -> dict[str, Any]:
    schemas, definitions = schemas_of(codec.shape for codec in fields.values())
    schema = {"type": "object", "properties": dict(zip(fields, schemas, strict=True))}
    return schema | {"$defs": definitions} if definitions else schema


def digest_of_notes(notes: Mapping[str, Any]) -> str:
    """Digest the notes of several named values. The result is empty if none of them has a note."""
    noted = {name: note for name, note in notes.items() if note is not NO_NOTE}
    return digest(to_json(noted)) if noted else ""


def digest_of_subject(subject: object, shown: object) -> str:
    """Digest whatever a request's `subject` holds beyond the JSON that is `shown`."""
    if is_unchanged(subject, shown):
        return ""
    return digest_of_notes({"subject": _explained(Identifier().note, subject, shown)})


def notes_to_send(value: object) -> tuple[Raw, bool]:
    """Return notes for an answer or signal, whose annotation is unknown here, and whether a schema can check it."""
    writer = noting.NoteWriter(None)
    with suppress(Exception):
        if not (isinstance(value, Raw) or is_json(value)):
            return Raw(check_size(_write(writer.describe(value)))), writer.is_readable
    return NULL, True


JSON: Final = Codec()

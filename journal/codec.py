"""Values in and out of the journal, by their annotations. What would not come back is refused."""

import copy
import functools
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import PurePath
from typing import Any, Final

import msgspec

from jalon.journal.canonical import (
    MAX_DEPTH,
    check_size,
    encode_foreign,
    explain,
    fields_of,
    is_model,
    plain,
)
from jalon.journal.errors import Unstorable

_JSON_TYPES: Final = frozenset({str, int, float, list, dict})
_encoder = msgspec.json.Encoder(enc_hook=encode_foreign)


def _decode_foreign(kind: Any, value: Any) -> object:
    if kind is object:
        return value
    if is_model(kind):
        return kind.model_validate_json(msgspec.json.encode(value))
    if isinstance(kind, type) and issubclass(kind, PurePath):
        return kind(value)
    raise TypeError(f"{getattr(kind, '__qualname__', kind)} objects can't be stored")


def _foreign_schema(kind: Any) -> dict[str, Any]:
    if is_model(kind):
        # With an id of its own, the model's references resolve inside it.
        return {"$id": f"urn:jalon:{kind.__name__}", **kind.model_json_schema()}
    is_path = isinstance(kind, type) and issubclass(kind, PurePath)
    return {"type": "string"} if is_path else {"description": str(kind)}


class Codec:
    """Stores and loads the values of one annotation."""

    def __init__(self, annotation: Any = Any) -> None:
        self.annotation = annotation
        # Values of these types fit, and can't be changed.
        self.kept_types = [kind for kind in (int, str, bool) if annotation is kind or annotation is Any]
        try:
            self._decoder = msgspec.json.Decoder(annotation, dec_hook=_decode_foreign)
        except (TypeError, NameError) as error:
            raise Unstorable(str(error)) from None

    def load(self, data: bytes | msgspec.Raw) -> Any:
        try:
            return self._decoder.decode(data)
        except Exception as error:  # A user's validator may raise anything.
            raise explain(error) from None

    def read(self, data: bytes | msgspec.Raw) -> Any:
        """Load what came from outside, where `3.0` and `"3"` may stand for 3."""
        try:
            kept = msgspec.json.decode(data, type=self.annotation, dec_hook=_decode_foreign, strict=False)
        except Exception as error:
            raise explain(error) from None
        plain(kept)  # "nan" must not.
        return kept

    def parse(self, data: bytes | msgspec.Raw) -> Any:
        """Read what a person typed, where a field that the annotation lacks is a slip."""
        kept = self.read(data)
        if unknown := _find_unknown_key(JSON.load(data), plain(kept), "$"):
            raise Unstorable(f"`{unknown}` is not one of its fields")
        return kept

    def store(self, value: object) -> tuple[msgspec.Raw, Any]:
        """The JSON to record, and the value that every reader of it will get."""
        data = _encode(value)
        kept = self._load_back(data, value)
        if kept == value:
            return msgspec.Raw(data), kept
        if loss := _find_loss(value, kept, "$"):
            raise Unstorable(loss)
        return self.completed(data, kept) or msgspec.Raw(data), kept

    def completed(self, data: bytes | msgspec.Raw, kept: object) -> msgspec.Raw | None:
        """`kept` as JSON, if decoding `data` filled something in: a default may be a new id each time."""
        with suppress(Unstorable):
            whole = _encode(kept)
            if JSON.load(whole) != JSON.load(data) and not _find_loss(kept, self.load(whole), "$"):
                return msgspec.Raw(whole)
        return None

    def is_same(self, recorded: bytes | msgspec.Raw, data: bytes | msgspec.Raw) -> bool:
        """Whether both load as one value, though a set's order or a field with a default may differ."""
        if bytes(recorded) == bytes(data):
            return True
        try:
            return _encode(plain(self.load(recorded))) == _encode(plain(self.load(data)))
        except Unstorable:
            return False

    def copy(self, value: object) -> Any:
        """A checked copy of an argument. Replay computes arguments again, so they need not survive JSON."""
        if type(value) in self.kept_types:
            return value
        kept = self._load_back(_encode(value), value)
        return copy.deepcopy(value) if _find_loss(value, kept, "$", strict=True) else kept

    def _load_back(self, data: bytes, value: object) -> Any:
        try:
            return self.load(data)
        except Unstorable:
            plain(value)  # A NaN was written as null: name it, rather than the null.
            raise

    @functools.cached_property
    def schema(self) -> msgspec.Raw:
        """JSON Schema, with which a process that lacks the code can check an answer."""
        schema = msgspec.json.schema(self.annotation, schema_hook=_foreign_schema)
        return msgspec.Raw(msgspec.json.encode(schema))


def object_schema(fields: Mapping[str, Codec]) -> dict[str, Any]:
    annotations = [codec.annotation for codec in fields.values()]
    schemas, definitions = msgspec.json.schema_components(annotations, schema_hook=_foreign_schema)
    schema = {"type": "object", "properties": dict(zip(fields, schemas, strict=True))}
    return schema | {"$defs": definitions} if definitions else schema


def _encode(value: object) -> bytes:
    try:
        data = check_size(_encoder.encode(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise explain(error) from None
    if len(data) > 2 * MAX_DEPTH and data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        plain(value)
    return data


def _find_loss(given: Any, kept: Any, where: str, *, strict: bool = False) -> str | None:
    """What went missing between `given` and `kept`. Unless `strict`, a tuple may become a list and a
    time zone its offset: nothing a workflow sees then differs between the first run and a replay."""
    if isinstance(given, datetime) and isinstance(kept, datetime):
        return "its time zone" if strict and given.tzinfo != kept.tzinfo else None
    if given == kept:
        return None
    if isinstance(given, float):
        plain(given)
    pairs = _pair_parts(given, kept, strict)
    if pairs is not None:
        for step, given_part, kept_part in pairs:
            if loss := _find_loss(given_part, kept_part, where + step, strict=strict):
                return loss
        return None
    # Plain data may stand for a record, a date or a Decimal. It must not turn into other plain data.
    if type(given) in _JSON_TYPES and type(kept) not in (str, bytes, int, float, list, dict):
        return _dropped_field(given, kept, where)
    if type(given) is dict and (dropped := _dropped_field(given, kept, where)):
        return dropped
    name = type(given).__qualname__
    if type(given) is type(kept):
        return f"the {name} at `{where}` would come back with another value"
    return f"the {name} at `{where}` would come back as {type(kept).__qualname__}. Name {name} in the annotation"


def _dropped_field(given: Any, kept: Any, where: str) -> str | None:
    unknown = _find_unknown_key(given, plain(kept), where)
    return unknown and f"`{unknown}` is not a field of its annotation, and would be dropped"


def _pair_parts(given: Any, kept: Any, strict: bool) -> list[tuple[str, Any, Any]] | None:
    if isinstance(given, list | tuple) and isinstance(kept, list | tuple):
        if len(given) != len(kept) or (type(given) not in (list, type(kept)) and strict):
            return None
        return [(f"[{index}]", *pair) for index, pair in enumerate(zip(given, kept, strict=True))]
    if isinstance(given, dict) and isinstance(kept, dict):
        if len(given) != len(kept):
            plain(given)
            return None
        pairs = []
        for (key, item), (kept_key, kept_item) in zip(given.items(), kept.items(), strict=True):
            pairs += [(f".{key} (a key)", key, kept_key), (f".{key}", item, kept_item)]
        return pairs
    kind: type = type(given)
    if type(given) is not type(kept):
        return None
    if is_model(kind):
        return [("", dict(given), dict(kept))]
    fields = fields_of(kind)
    if fields is None:
        return None
    return [(f".{f.key}", getattr(given, f.attribute), getattr(kept, f.attribute)) for f in fields]


def _find_unknown_key(given: Any, kept: Any, where: str) -> str | None:
    if isinstance(given, dict) and isinstance(kept, dict):
        for key, item in given.items():
            if key not in kept:
                return f"{where}.{key}"
            if found := _find_unknown_key(item, kept[key], f"{where}.{key}"):
                return found
    elif isinstance(given, list) and isinstance(kept, list):
        for index, pair in enumerate(zip(given, kept, strict=False)):
            if found := _find_unknown_key(*pair, f"{where}[{index}]"):
                return found
    return None


JSON: Final = Codec()

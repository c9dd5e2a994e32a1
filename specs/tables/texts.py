"""Any cell as stable text."""

import unicodedata
from decimal import Decimal

import msgspec

from jalon.specs.tables.names import trim
from jalon.specs.tables.numbers import spell_decimal


def to_text(value: object) -> str:
    if isinstance(value, str):
        return value.strip() if value.isascii() else unicodedata.normalize("NFC", trim(value))
    if value is None:
        return ""
    if isinstance(value, float):
        return spell_decimal(Decimal(repr(value)))
    return unicodedata.normalize("NFC", msgspec.json.encode(value, order="sorted").decode())

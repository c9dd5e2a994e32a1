"""Numbers as people write them."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Final

from jalon.specs.tables.rows import AmbiguousValue, BadValue

_MAX_MAGNITUDE: Final = 308
_NOT_A_NUMBER: Final = "is not a number. Write it like 1234.5, without a unit."
_PLAIN: Final = re.compile(r"-?(?:[1-9]\d{0,2}(?P<unsure>[.,])\d{3}|\d{1,30}(?:[.,]\d{1,30})?)", re.ASCII)
_TO_ASCII: Final = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\u2212\u2013\u00a0\u202f\u2009\u2019", "--   '"
)
_CODES: Final = "AUD|BRL|CAD|CHF|CNY|CZK|DKK|EUR|GBP|HKD|HUF|INR|JPY|KRW|MXN|NOK|NZD|PLN|SEK|SGD|TRY|USD|ZAR"
# All of Unicode's currency signs are below this. A cent is left out, since it changes what the number means.
_SIGNS: Final = "".join(it for it in map(chr, range(0x20D0)) if unicodedata.category(it) == "Sc" and it != "¢")
_CURRENCY: Final = re.compile(
    rf"\s*((?:[A-Z]{{1,2}})?[{_SIGNS}]|(?<![^\W\d])(?:{_CODES}|kr\.?|zł|Kč|Ft)(?![^\W\d]))\s*"
)
_AMOUNT: Final = re.compile(r"[-+(]?\0[^\0]+|[^\0]+\0[-)]?")


def split_money(text: str) -> tuple[str, str]:
    """An amount without the currency before or after it, and that currency. Other text is left as it is."""
    ascii = text.translate(_TO_ASCII)
    if len(parts := _CURRENCY.split(ascii)) != 3 or not _AMOUNT.fullmatch(f"{parts[0]}\0{parts[2]}"):
        return text, ""
    # In a spreadsheet's accounting format, a dash is zero.
    return "0" if (amount := parts[0] + parts[2]) == "-" else amount, parts[1]


def _compile_spelling(mark: str, grouper: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<by>[{grouper} '])(?:(?:\d{{3}}(?P=by))*|(?:\d\d(?P=by))+)\d{{3}}"
    return re.compile(
        rf"(?P<sign>[-+]?)(?=[{mark}]?\d)(?P<whole>\d*|{grouped})"
        rf"(?:[{mark}](?P<fraction>\d*)(?P<exponent>[eE][-+]?\d+)?|(?P<bare_exponent>[eE][-+]?\d+))?",
        re.ASCII,
    )


_SPELLINGS: Final = {".": _compile_spelling(".", ","), ",": _compile_spelling(",", ".")}


def list_readings(text: str) -> dict[str, Decimal]:
    """What `text` is worth with each decimal mark that it allows."""
    text = text.translate(_TO_ASCII)
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    readings = {}
    for mark, spelling in _SPELLINGS.items():
        match = spelling.fullmatch(text)
        # 1.234E+5 has a decimal point: nobody groups the digits before an exponent.
        if match and not (match["by"] and match["bare_exponent"]):
            whole = match["whole"].replace(match["by"], "") if match["by"] else match["whole"]
            exponent = match["exponent"] or match["bare_exponent"] or ""
            try:
                readings[mark] = Decimal(f"{match['sign']}{whole}.{match['fraction'] or ''}{exponent}")
            except InvalidOperation:
                continue
    return readings


def read_number(value: object, find_mark: Callable[[str], str | None]) -> Decimal:
    """`find_mark` gives the column's decimal mark. It is asked only when the value has two readings."""
    if isinstance(value, str):
        plain = _PLAIN.fullmatch(value)
        if plain and (not plain["unsure"] or plain["unsure"] == find_mark(value)):
            return Decimal(value.replace(",", "."))
        number = _choose(value, find_mark)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        number = Decimal(repr(value))
    else:
        raise BadValue(_NOT_A_NUMBER)
    if abs(number.adjusted()) >= _MAX_MAGNITUDE:
        raise BadValue(f"is out of range. Keep its exponent under {_MAX_MAGNITUDE}.")
    return number


def _choose(text: str, find_mark: Callable[[str], str | None]) -> Decimal:
    readings = list_readings(text)
    if not readings:
        raise BadValue(_NOT_A_NUMBER)
    numbers = sorted(set(readings.values()))
    if len(numbers) == 1:
        return numbers[0]
    if mark := find_mark(text):
        return readings[mark]
    small, large = sorted(numbers, key=abs)
    # A fourth decimal is what tells a fraction from a group of thousands.
    raise AmbiguousValue(
        f"could be {spell_decimal(large)} or a decimal fraction, and its column doesn't settle which. "
        f"Write {spell_decimal(large)} or {small}0, or name the mark before fractions: --decimal . or --decimal ,"
    )


def to_whole(number: Decimal, value: object) -> int:
    whole = int(number)
    if whole != number:
        raise BadValue("is not a whole number. Remove its fraction.")
    # A spreadsheet shows 12 digits and more as 1.23457E+11, and saves what it shows.
    if number.adjusted() >= 11 and "e" in str(value).lower() and len(number.as_tuple().digits) <= number.adjusted():
        raise BadValue("may have lost digits in a spreadsheet. Format the column as text, and write it in full.")
    return whole


def spell_decimal(number: Decimal) -> str:
    """One text for each number: no exponent, no trailing zeros, no negative zero."""
    if not number:
        return "0"
    text = format(number, "f")
    return text.rstrip("0").removesuffix(".") if "." in text else text

"""Matching a cell to one of a few allowed values: a bool, an Enum or a Literal."""

from collections.abc import Callable, Mapping
from typing import Any, Final

from jalon.specs.tables.names import fold
from jalon.specs.tables.numbers import list_readings
from jalon.specs.tables.rows import BadValue
from jalon.specs.tables.texts import to_text

# Spreadsheets write TRUE and FALSE in the language of their menus.
_TRUE: Final = ("true", "t", "yes", "y", "on", "1", "1.0", "vrai", "wahr", "verdadero", "verdadeiro", "vero", "waar")
_FALSE: Final = ("false", "f", "no", "n", "off", "0", "0.0", "faux", "falsch", "falso", "onwaar")
_BOOLEANS: Final = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)


def read_bool(value: object) -> bool:
    try:
        return _BOOLEANS[to_text(value).casefold()]
    except KeyError:
        raise BadValue("is neither true nor false. Write true, false, yes, no, 1 or 0.") from None


def make_chooser(choices: list[Any], by_name: Mapping[str, Any]) -> Callable[[object], Any]:
    """A value wins over a member's name, and an exact spelling over a loose one that fits a single choice."""
    exact = {**by_name, **{to_text(choice): choice for choice in choices}}
    loose: dict[str, set[Any]] = {}
    for spelling, choice in exact.items():
        if isinstance(choice, str | bool) or spelling in by_name:
            loose.setdefault(_loosen(spelling), set()).add(choice)
    numbers = [choice for choice in choices if type(choice) in (int, float)]

    def choose(value: object) -> Any:
        text = to_text(value)
        if text in exact:
            return exact[text]
        found = loose.get(_loosen(text), set())
        if not found and len(readings := set(list_readings(text).values())) == 1:
            found = {number for number in numbers if number in readings}
        if len(found) != 1:
            raise BadValue(f"is not one of the choices. Write one of: {', '.join(map(to_text, choices))}.")
        return next(iter(found))

    return choose


def _loosen(text: str) -> str:
    # A dash is a gap in `in-progress`, but a sign in `A-` and `-1`.
    return "-" * text.startswith("-") + fold(text) + "-" * text.endswith("-")

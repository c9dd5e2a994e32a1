"""Intervals as people write them: `5m`, `every 5 minutes`, `toutes les 5 minutes`."""

import re
from typing import Final

from jalon.common.durations import UNITS, read_seconds

# No interval is under a second, so a task that starts with `500ms` is about something else.
_NAMES: Final = [name for name in UNITS if name != "ms"]
_WORD: Final = "|".join(name for name in _NAMES if len(name) > 3 or name == "day")
_PART: Final = rf"[0-9]{{1,12}}(?:\.[0-9]{{1,6}})? ?(?:{'|'.join(_NAMES)})(?![^\W\d])"
_AMOUNT: Final = rf"{_PART}(?: ?{_PART}){{0,4}}"
_EACH: Final = "(?:every|each|chaque|tou(?:te)?s les) "
_EVERY: Final = rf"{_EACH}(?:{_AMOUNT}|(?:{_WORD})\b)"
# After these the interval goes on, as in `every day at 9`, and is more than we can read.
_GOES_ON: Final = r"(?! (?:at|on|of|from|between|and|until|during|except|à|le|de|entre|et|sauf|jusqu\S*|[0-9]+)\s)"
# Anywhere in a task, these may say when in the day or the week a long interval falls.
_SET_TIME: Final = re.compile(
    r"\b(?:at|à|vers) [0-9]|[0-9] ?[ap]m\b|[0-9]:[0-9]{2}"
    r"|\b(?:noon|midnight|morning|evening|night|midi|minuit|matin|soir"
    r"|(?:mon|tues|wednes|thurs|fri|satur|sun|week)day|(?:lun|mar|mercre|jeu|vendre|same)di|dimanche)s?\b",
    re.IGNORECASE,
)
_AT_START: Final = re.compile(rf"({_EVERY}|{_AMOUNT}){_GOES_ON}[,:]?(?:\s+|$)", re.IGNORECASE)
_AT_END: Final = re.compile(rf"\s({_EVERY})\.?$", re.IGNORECASE)


def read_interval(text: str) -> float | None:
    """Its seconds, if the whole text is an interval."""
    amount = re.sub(f"^{_EACH}", "", " ".join(text.lower().split()))
    return read_seconds(f"1 {amount}" if re.fullmatch(_WORD, amount) else amount)


def take_interval(text: str) -> tuple[str | None, str]:
    """The interval that starts or ends a task, and the rest. One in the middle may be a part of the task."""
    text = text.strip()
    if found := _AT_START.match(text):
        rest = text[found.end() :]
        # As in `every second Tuesday`.
        if found[1].lower().endswith(("every second", "each second")) and found[0].rstrip() == found[1]:
            return None, text
    elif found := _AT_END.search(text):
        rest = text[: found.start()].rstrip(", \t\n")
    else:
        return None, text
    is_long = (read_interval(found[1]) or 0) >= 86400
    return (None, text) if is_long and _SET_TIME.search(rest) else (found[1], rest)

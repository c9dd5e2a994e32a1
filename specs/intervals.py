"""Intervals as people write them: `5m`, `every 5 minutes`, `toutes les 5 minutes`."""

import re
from typing import Final

_UNITS: Final = {
    1: "s sec secs second seconds seconde secondes",
    60: "m mn min mins minute minutes",
    3600: "h hr hrs hour hours heure heures",
    86400: "d j day days jour jours",
    604800: "w week weeks semaine semaines",
}
_SECONDS_IN: Final = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}
_UNIT: Final = "|".join(sorted(_SECONDS_IN, key=len, reverse=True))
_WORD: Final = "|".join(name for name in _SECONDS_IN if len(name) > 3 or name == "day")
_PART: Final = rf"([0-9]{{1,12}}(?:\.[0-9]{{1,6}})?) ?({_UNIT})(?![^\W\d])"
_AMOUNT: Final = rf"{_PART}(?: ?{_PART}){{0,4}}"
_EVERY: Final = rf"(?:every|each|chaque|tou(?:te)?s les) (?:{_AMOUNT}|(?:{_WORD})\b)"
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
    text = " ".join(text.lower().split())
    if not any(re.fullmatch(f"{_EVERY}|{_AMOUNT}", each) for each in (text, f"every {text}")):
        return None
    parts = re.findall(_PART, text) or [("1", text.split()[-1])]
    return sum(float(count) * _SECONDS_IN[unit] for count, unit in parts)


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
    is_long = (read_interval(found[1]) or 0) >= _SECONDS_IN["day"]
    return (None, text) if is_long and _SET_TIME.search(rest) else (found[1], rest)

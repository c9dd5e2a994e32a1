"""Tags: names and values that a run is given at its start, to list it and to erase it by."""

from collections.abc import Mapping
from typing import Final
from uuid import UUID

from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.text import as_line

Tags = Mapping[str, str | int | UUID]

MAX_TAGS: Final = 32
MAX_NAME_CHARACTERS: Final = 64
MAX_VALUE_CHARACTERS: Final = 256


def read_tags(given: Tags | None) -> dict[str, str]:
    """A whole number or a UUID becomes its text."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidInput(f'tags is a dict, as in {{"customer": "c1"}}, not {given!r:.80}.')
    if len(given) > MAX_TAGS:
        raise InvalidInput(
            f"{len(given):,} tags are past the limit of {MAX_TAGS} for a run. Put the rest in its input."
        )
    tags = {}
    for given_name, given_value in given.items():
        name, value = as_line(given_name, MAX_NAME_CHARACTERS), as_line(given_value, MAX_VALUE_CHARACTERS)
        if name is None or "=" in name:
            raise InvalidInput(
                f"{given_name!r:.80} can't be a tag's name. The limit is one line of 1 to {MAX_NAME_CHARACTERS} "
                "characters, with no `=`."
            )
        if value is None:
            raise InvalidInput(
                f"The tag {name} can't have the value {given_value!r:.80}. The limit is one line of 1 to "
                f"{MAX_VALUE_CHARACTERS} characters, a whole number or a UUID."
            )
        tags[name] = value
    return tags

"""The files that a word of a shell line may name."""

import os
import re
from typing import NamedTuple

from jalon.specs.permissions.paths import Where
from jalon.specs.shell.line import Route, Word, quoted, unknown


class Place(NamedTuple):
    path: str
    is_known: bool
    """False when a variable or a `cd` that we can't follow has a part in it."""
    is_glob: bool


def locate(word: Word, routes: frozenset[Route], where: Where) -> list[Place]:
    """One place for each directory that the shell may be in."""
    places = []
    for route in sorted(routes):
        place = Place(where.working_directory, is_known=True, is_glob=False)
        for step in (*route, word):
            place = _follow(place, step, where)
        places.append(place)
    return places


def _follow(start: Place, word: Word, where: Where) -> Place:
    shape = word.shape
    if shape == "~" or shape.startswith("~/"):
        shape = quoted(where.home) + shape[1:]
    # The line may have changed these, so their usual values serve only to refuse.
    usual = {
        "HOME": where.home,
        "PWD": start.path,
        "JALON_HOME": "/.jalon",
        "JALON_DB": where.journal or "/.jalon",
    }
    for name, value in usual.items():
        shape = shape.replace(unknown(name), quoted(value))
    shape = re.sub(r"^~\+(?=/|$)", lambda _: quoted(start.path), shape)
    shape = re.sub(rf"^~{re.escape(os.path.basename(where.home))}(?=/|$)", lambda _: quoted(where.home), shape)
    text = Word(shape, word.source).text
    is_known = word.is_known and not re.match(r"~[^/]", word.shape)
    if text.startswith("/"):
        return Place(text, is_known, word.is_glob)
    return Place(os.path.join(start.path, text), is_known and start.is_known, word.is_glob or start.is_glob)

"""Path rules: gitignore patterns, matched against a path as written and as its links resolve."""

import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from jalon.specs.shell.line import Route, Word, quoted, unknown


class Where(Struct, frozen=True, kw_only=True):
    """The places that rules are relative to, and those that an agent may not change. All are absolute."""

    project_root: str
    working_directory: str
    home: str
    config_folders: tuple[str, ...] = ()
    config_files: tuple[str, ...] = ()
    """Configuration that lies outside those folders."""
    journal: str | None = None

    def absolute(self, path: str) -> str:
        """The path that a tool must open for this argument, so that it opens what was decided on."""
        if path == "~" or path.startswith("~/"):
            path = self.home + path[1:]
        return os.path.join(self.working_directory, path)


def forms(path: str) -> tuple[str, ...]:
    """An absolute path without its `..`, the link that it names, and the file that it leads to."""
    path = "/" + re.sub("[\0\ud800-\udc7f\udd00-\udfff]", "?", path).lstrip("/")
    written = os.path.normpath(path)
    folder, name = os.path.split(path)
    link = os.path.normpath(os.path.join(os.path.realpath(folder), name))
    return tuple(dict.fromkeys([written, link, os.path.realpath(path), os.path.realpath(written)]))


def below(folder: str, path: str) -> str | None:
    """`path` relative to `folder`, empty for the folder itself, or None when it is elsewhere."""
    start = folder.rstrip("/") + "/"
    return path[len(start) :] if f"{path}/".startswith(start) else None


def check_pattern(pattern: str) -> None:
    """Raises ValueError for a pattern that gitignore would drop in silence, or that can't match."""
    if pattern.startswith("!"):
        raise ValueError("a path can't be negated with `!`; use a narrower pattern")
    if re.match(r"\$|~[\w.-]+/", pattern):
        raise ValueError("variables and ~user are not expanded; start with //, ~/, / or ./")
    if re.search(r"\\\w", pattern):
        raise ValueError("separate folders with `/`")
    if re.search(r"\{.*,.*\}", pattern):
        raise ValueError("braces are not expanded; write one rule for each choice")
    if re.search(r"[*?\[].*/\.\.(/|$)", pattern):
        raise ValueError("`..` can't follow a wildcard")
    _compile(f"/{pattern.lstrip('/') or '**'}")


def restricts(pattern: str, where: Where) -> Callable[[str], bool]:
    """The test of a deny or ask rule on one form of a path. It ignores case, as some file systems do."""
    anchor, rest = _anchor(pattern, where)
    is_floating = anchor is None
    root = anchor or where.project_root
    scopes = [(folder, f"/{rest}") for folder in forms(root)]
    # When the rule names a link, what it points to is restricted under its own name too.
    fixed = re.match(r"(?:[^*?\[\\/]+(?:/|$))*", rest)
    if fixed and fixed[0]:
        scopes.append((forms(os.path.join(root, fixed[0]))[-1], f"/{rest[fixed.end() :]}"))
    roots = [folder.lower() for folder in forms(root)]

    def test(path: str) -> bool:
        path = path.lower()
        if is_floating:
            # Folders above the project don't count: `src/**` isn't about a project kept in ~/src.
            inside = next((found for folder in roots if (found := below(folder, path)) is not None), path[1:])
            if _covers(f"**/{rest.lower()}", inside, as_folder=True):
                return True
        return any(_covers(tail.lower(), below(top.lower(), path), as_folder=True) for top, tail in scopes)

    return test


def permits(pattern: str, path: str, where: Where, *, as_folder: bool = False) -> bool:
    """Whether an allow rule covers one form of a path. `as_folder` asks about all that is under it."""
    anchor, rest = _anchor(pattern, where)
    gitignore = rest if anchor is None and not rest.startswith("#") else f"/{rest}"
    last = rest.rpartition("/")[2]
    for folder in forms(anchor or where.working_directory):
        inside = below(folder, path)
        if inside is None:
            continue
        if last == "**" or not re.search(r"[*?\[]", last):
            if _covers(gitignore, inside, as_folder=as_folder):
                return True
            continue
        # To git, `docs/*` covers all that is in the folders that it matches. Here a star stays in its own.
        has_fixed_depth = "/" in gitignore and "**" not in gitignore
        if (
            _covers(gitignore, inside)
            and _covers(f"/{last}", inside.rpartition("/")[2])
            and (not has_fixed_depth or inside.count("/") == rest.count("/"))
            and not (as_folder and os.path.isdir(path))
        ):
            return True
    return False


def _anchor(pattern: str, where: Where) -> tuple[str | None, str]:
    """The folder that a pattern starts from, None if it has no prefix, and the rest of it."""
    if pattern.startswith("//"):
        folder, rest = "/", pattern
    elif pattern.startswith("/"):
        folder, rest = where.project_root, pattern
    elif pattern == "~" or pattern.startswith("~/"):
        folder, rest = where.home, pattern[1:]
    elif os.path.normpath(pattern).split("/")[0] in (".", "..") or pattern.startswith("./"):
        folder, rest = where.working_directory, pattern
    else:
        return None, _tidy(pattern)
    parts = _tidy(rest.lstrip("/")).split("/")
    while parts and parts[0] in (".", ".."):
        folder = os.path.normpath(os.path.join(folder, parts.pop(0)))
    return folder, "/".join(parts)


def _tidy(pattern: str) -> str:
    return os.path.normpath(pattern) + ("/" if pattern.endswith("/") else "")


def _covers(gitignore: str, relative: str | None, *, as_folder: bool = False) -> bool:
    if relative is None:
        return False
    if gitignore in ("/", "/**", "**"):
        return True
    matches = _compile(gitignore)
    relative = relative.replace("\n", "?")  # The library's `**` stops at a line end.
    return bool(relative) and (matches(relative) or (as_folder and matches(f"{relative}/")))


@lru_cache(maxsize=4096)
def _compile(gitignore: str) -> Callable[[str], bool]:
    from pathspec import GitIgnoreSpec

    try:
        spec = GitIgnoreSpec.from_lines([gitignore], backend="simple")
    except (ValueError, re.error):
        spec = None
    if spec is None or not any(pattern.include for pattern in spec.patterns):
        raise ValueError("it isn't a gitignore pattern; check its brackets and backslashes")
    return spec.match_file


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
    usual = {"HOME": where.home, "PWD": start.path, "JALON_HOME": "/.jalon", "JALON_DB": where.journal or "/.jalon"}
    for name, value in usual.items():
        shape = shape.replace(unknown(name), quoted(value))
    shape = re.sub(r"^~\+(?=/|$)", lambda _: quoted(start.path), shape)
    shape = re.sub(rf"^~{re.escape(os.path.basename(where.home))}(?=/|$)", lambda _: quoted(where.home), shape)
    text = Word(shape, word.source).text
    is_known = word.is_known and not re.match(r"~[^/]", word.shape)
    if text.startswith("/"):
        return Place(text, is_known, word.is_glob)
    return Place(os.path.join(start.path, text), is_known and start.is_known, word.is_glob or start.is_glob)

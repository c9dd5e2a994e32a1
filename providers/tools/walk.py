"""Finding the files that Glob and Grep may look at."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from jalon.providers.tools.files import open_text
from jalon.providers.tools.workspace import FAILURES, ToolFailure, Workspace

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_ALTERNATIVES = 100

# The .gitignore files in force, each with its folder, the nearest first.
_Ignores = tuple[tuple[Path, "GitIgnoreSpec"], ...]


class Pattern:
    """What remains of a glob to match. It goes a name at a time: one regex could backtrack for ever."""

    def __init__(self, alternatives: set[tuple[str, ...]]) -> None:
        self._alternatives = set()
        for segments in alternatives:
            self._alternatives.add(segments)
            while len(segments) > 1 and segments[0] == "**":
                segments = segments[1:]
                self._alternatives.add(segments)

    @classmethod
    def parse(cls, glob: str) -> "Pattern":
        import bracex

        try:
            return cls({Path(text).parts for text in bracex.expand(glob, limit=MAX_ALTERNATIVES)} - {()})
        except (bracex.ExpansionLimitException, RecursionError):
            raise ToolFailure(f"The braces give over {MAX_ALTERNATIVES} patterns. Use a wildcard.") from None

    def matches_file(self, name: str) -> bool:
        return any(len(segments) == 1 and fnmatchcase(name, segments[0]) for segments in self._alternatives)

    def inside(self, folder: str) -> "Pattern | None":
        """The pattern for a folder's content, or None when nothing in it can match."""
        remaining = {
            segments if segments[0] == "**" else segments[1:]
            for segments in self._alternatives
            if fnmatchcase(folder, segments[0])
        } - {()}
        return Pattern(remaining) if remaining else None


def is_hidden(path: Path, workspace: Workspace) -> bool:
    return any(map(workspace.hides, {Path(os.path.normpath(path)), Path(os.path.realpath(path))}))


def walk(
    root: Path, pattern: Pattern, workspace: Workspace, *, ignored_files: bool, on_entry: Callable[[], None]
) -> Iterator[Path]:
    """Matching regular files, by name. Below `root` it enters no link, `.git` or git-ignored folder."""
    above = [folder for folder in root.parents if folder.is_relative_to(workspace.directory.absolute())]
    # A folder that was asked for by name is searched even though it is ignored.
    inherited = tuple(i for folder in above for i in _read_ignores(folder) if not _ignores((i,), root, "/"))
    pending = [] if is_hidden(root, workspace) else [(root, pattern, inherited)]
    while pending:
        folder, pattern, ignores = pending.pop()
        ignores = _read_ignores(folder) + ignores
        below = []
        for entry in _entries(folder, required=folder == root):
            on_entry()
            path = folder / entry.name
            if entry.is_dir(follow_symlinks=False):
                rest = pattern.inside(entry.name) if entry.name != ".git" else None
                if rest and not _ignores(ignores, path, "/") and not is_hidden(path, workspace):
                    below.append((path, rest, ignores))
            elif (
                pattern.matches_file(entry.name)
                and os.path.isfile(path)
                and (ignored_files or not _ignores(ignores, path))
                and not is_hidden(path, workspace)
            ):
                yield path
        pending.extend(reversed(below))


def _entries(folder: Path, *, required: bool) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError:
        if required:
            raise
        return []


def _read_ignores(folder: Path) -> _Ignores:
    from pathspec import GitIgnoreSpec

    with suppress(*FAILURES), open_text(folder / ".gitignore") as file:
        lines = file.read().decode("utf-8-sig", "replace").splitlines()
        return ((folder, GitIgnoreSpec.from_lines(lines, backend="simple")),)
    return ()


def _ignores(ignores: _Ignores, path: Path, suffix: str = "") -> bool:
    for folder, spec in ignores:
        verdict = spec.check_file(f"{path.relative_to(folder)}{suffix}").include
        if verdict is not None:
            return verdict
    return False

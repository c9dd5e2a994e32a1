"""The Glob and Grep tools."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from jalon.providers.tools.files import open_text
from jalon.providers.tools.listing import Cut, Listing
from jalon.providers.tools.results import ToolResult
from jalon.providers.tools.walk import Pattern, is_hidden, walk
from jalon.providers.tools.workspace import Arguments, ToolFailure, Workspace, failures_as_results

GLOB_FILES = 500
_BLOCK_BYTES = 1 << 18
_LONGEST_LINE_BYTES = 1 << 22

_Search = Callable[[bytes], object]


class Glob(Arguments, frozen=True):
    """List the files whose path matches a pattern. Folders that git ignores are skipped unless path or the
    start of the pattern names them."""

    pattern: Annotated[
        str, Meta(min_length=1, description="Such as src/**/*.{js,ts}. * stays in one folder; ** goes to any depth.")
    ]
    path: Annotated[str, Meta(description="The folder to search.")] = "."


class Grep(Arguments, frozen=True):
    """Search text files, line by line, for a regular expression. What git ignores is skipped unless path
    names it."""

    pattern: Annotated[
        str, Meta(description="RE2 syntax: no look-around or back-references. Start with (?i) to ignore case.")
    ]
    path: Annotated[str, Meta(description="The file or folder to search.")] = "."
    glob: Annotated[str, Meta(description="Only files like this, such as *.py; with a leading !, all others.")] = ""
    output_mode: Annotated[
        Literal["files_with_matches", "content", "count"],
        Meta(description="Give the files' paths, the lines as path:number:text, or path:count."),
    ] = "files_with_matches"
    head_limit: Annotated[int, Meta(ge=0, description="The most lines of output; 0 for all that fit.")] = 250


@failures_as_results
def glob(arguments: Glob, workspace: Workspace) -> ToolResult:
    start = workspace.locate(arguments.path)
    if not start.is_dir():
        raise ToolFailure(f"{start} is not a folder. Give a folder as path, or leave it out.")
    parts = Path(arguments.pattern + ("*" if arguments.pattern.endswith("/") else "")).parts
    named = list(takewhile(lambda part: not re.search(r"[*?\[{\\]", part), parts[:-1]))
    root = workspace.locate(str(Path(*named))) if named[:1] == ["~"] else start.joinpath(*named)
    pattern = Pattern.parse("/".join(parts[len(named) :]))
    listing = Listing(workspace, GLOB_FILES)
    try:
        if root.is_dir():
            for path in walk(root, pattern, workspace, ignored_files=True, on_entry=listing.check_time):
                listing.add(workspace.label(path))
    except Cut as reason:
        return listing.cut(reason, "Narrow the pattern or the path.")
    return listing.whole("No file matches.")


@failures_as_results
def grep(arguments: Grep, workspace: Workspace) -> ToolResult:
    search = _compile(arguments.pattern)
    root = workspace.locate(arguments.path)
    listing = Listing(workspace, arguments.head_limit or 1 << 30)

    def report(path: Path) -> None:
        label, matches = workspace.label(path), _matching_lines(path, search, listing)
        if arguments.output_mode == "content":
            for number, line in matches:
                listing.add(f"{label}:{number}:{line.decode(errors='replace')}")
        elif arguments.output_mode == "count":
            if count := sum(1 for _ in matches):
                listing.add(f"{label}:{count}")
        elif any(matches):
            listing.add(label)

    try:
        if root.is_dir():
            for path in _files_to_search(root, arguments.glob, workspace, listing):
                # A binary or unreadable file is a failure only when it was asked for by name.
                with suppress(ToolFailure, OSError):
                    report(path)
        elif not is_hidden(root, workspace):
            report(root)
    except Cut as reason:
        return listing.cut(reason, "Narrow the pattern, the path or the glob.")
    return listing.whole("No line matches.")


def _compile(pattern: str) -> _Search:
    """RE2 takes linear time and bounded memory. `re` could backtrack for hours, holding the interpreter."""
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.log_errors = False
    try:
        search: _Search = re2.compile(b"(?m)" + pattern.encode(), options).search
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").replace("(?m)", "", 1)
        raise ToolFailure(
            f"The pattern is not valid RE2: {cause}. Escape ( [ {{ * + ? with a backslash to match them, "
            "and use no look-around or back-reference."
        ) from None
    return search


def _files_to_search(root: Path, glob: str, workspace: Workspace, listing: Listing) -> Iterable[Path]:
    def files(text: str) -> Iterator[Path]:
        pattern = Pattern.parse(text.lstrip("/") if "/" in text else f"**/{text}")
        return walk(root, pattern, workspace, ignored_files=False, on_entry=listing.check_time)

    if glob.startswith("!"):
        excluded = set(files(glob[1:]))
        return (path for path in files("*") if path not in excluded)
    return files(glob or "*")


def _matching_lines(path: Path, search: _Search, listing: Listing) -> Iterator[tuple[int, bytes]]:
    with open_text(path) as file:
        first = 1
        while block := file.read(_BLOCK_BYTES):
            listing.check_time()
            block = (block + file.readline(_LONGEST_LINE_BYTES)).removeprefix(BOM_UTF8).replace(b"\r\n", b"\n")
            # Most blocks hold no match, and one search of the whole says so far sooner than one per line.
            if search(block):
                for number, line in enumerate(block.removesuffix(b"\n").split(b"\n"), start=first):
                    if search(line):
                        yield number, line
            first += block.count(b"\n")

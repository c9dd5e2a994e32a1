"""A project's context files, with those that they import by `@path`."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Final

from msgspec import Struct

from jalon.specs.folders import CONTEXT_FILES
from jalon.specs.text import InvalidFile, read_text

_MOST_HOPS: Final = 4
_MOST_CHARACTERS: Final = 1_000_000
_IMPORT: Final = re.compile(r"(?<![^\s*])@((?:\\ |\S)+)")


class Context(Struct, frozen=True):
    """`path` is that of the first file. The text of the others follows its own, each under its name."""

    path: str
    text: str


def read_context(
    root: Path, config_folders: Sequence[Path], refusal: Callable[[Path], str | None], warnings: list[str]
) -> Context | None:
    """`refusal` says why a file may not be imported, if so. Raises InvalidFile for one that is not an import."""
    first = [root / name for name in CONTEXT_FILES if os.path.isfile(root / name)][:1]
    is_claudes = any(folder.name == ".claude" for folder in config_folders)
    more = [root / name for name in ["CLAUDE.md"] * is_claudes + [".claude/CLAUDE.md", "CLAUDE.local.md"]]
    texts: dict[str, tuple[Path, str]] = {}

    def add(path: Path, hops: int) -> None:
        if (real := os.path.realpath(path)) in texts:
            return
        text = read_text(path)
        if hops and len(text) + sum(len(it) for _, it in texts.values()) > _MOST_CHARACTERS:
            raise InvalidFile(f"the context would be over {_MOST_CHARACTERS:,} characters. Import less.")
        texts[real] = path, text
        for written in _imports(text):
            target = Path(os.path.normpath(path.parent / os.path.expanduser(written)))
            # Most `@words` are people or packages.
            if not (os.path.isfile(target) or written.endswith(".md")):
                continue
            try:
                if why := refusal(target) or (hops == _MOST_HOPS and f"imports go {_MOST_HOPS} deep at most."):
                    raise InvalidFile(why)
                add(target, hops + 1)
            except InvalidFile as error:
                warnings.append(f"{path}: @{written} is not imported: {error}")

    for path in filter(os.path.isfile, [*first, *more]):
        add(path, 0)
    if not texts:
        return None
    (path, text), *others = texts.values()
    sections = (f"# From {os.path.relpath(other, root)}\n\n{its_text}" for other, its_text in others)
    return Context(str(path), "\n\n".join([text, *sections]))


def _imports(text: str) -> Iterator[str]:
    """Those outside code."""
    if "@" not in text:
        return
    from markdown_it import MarkdownIt

    # With no emphasis, `@__init__.py` stays one piece of text.
    for block in MarkdownIt("commonmark").disable("emphasis").parse(text):
        for token in block.children or ():
            for written in _IMPORT.findall(token.content) if token.type == "text" else ():
                yield written.partition("#")[0].replace("\\ ", " ").rstrip(".,;:!?)*")

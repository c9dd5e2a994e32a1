"""The agents and skills in some folders. One broken file is a warning, and its neighbours are still read."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from jalon.specs.agent import AGENT_FILE, Agent
from jalon.specs.header import NoHeader
from jalon.specs.skill import SKILL_FILE, Skill
from jalon.specs.text import InvalidFile

Named = TypeVar("Named", Agent, Skill)


def agent_files(folder: Path) -> Iterator[Path]:
    """At any depth. Other Markdown beside or below an AGENT.md belongs to that agent."""
    visited = set()
    for directory, folders, files in os.walk(folder, followlinks=True):
        is_one_agent = AGENT_FILE in files and directory != str(folder)
        if (real := os.path.realpath(directory)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = [] if is_one_agent else sorted(name for name in folders if not name.startswith("."))
        for name in [AGENT_FILE] if is_one_agent else sorted(files):
            if name.lower().endswith(".md") and not name.startswith("."):
                yield Path(directory, name)


def neighbours(agent_file: Path) -> list[Path]:
    """For an agent outside any configuration folder. Its folder could be anything, so it isn't walked."""
    folder = agent_file.parent.parent if agent_file.name == AGENT_FILE else agent_file.parent
    inner = (os.path.join(entry, AGENT_FILE) for entry in folder.glob("*"))
    return sorted([*folder.glob("[!.]*.md"), *(Path(path) for path in inner if os.path.isfile(path))])


def skill_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*/{SKILL_FILE}"))


def collect(
    levels: Iterable[Iterable[Path]], read: Callable[[Path], Named], warnings: list[str], *, strays: bool = False
) -> list[Named]:
    """By name; an earlier level wins. With `strays`, Markdown without a header is passed over in silence."""
    found: dict[str, Named | None] = {}
    for files in levels:
        level: dict[str, Named] = {}
        broken = []
        for path in files:
            is_in_folder = path.name in (AGENT_FILE, SKILL_FILE)
            try:
                item = read(path)
            except InvalidFile as error:
                is_prose = isinstance(error, NoHeader) and (strays or path.stem.upper() == "README")
                if is_in_folder or not is_prose:
                    warnings.append(f"Skipped {error}")
                    broken.append(path.parent.name if is_in_folder else path.stem)
                continue
            if (first := level.setdefault(item.name, item)) is not item:
                warnings.append(f"Skipped {path}: {first.path} is already named {item.name!r}. Rename one.")
        # A broken file still hides its global namesake, which may have wider limits.
        found = dict.fromkeys(broken) | level | found
    return [item for _, item in sorted(found.items()) if item]

"""Finding and reading a module and all that it imports."""

import os
import re
from pathlib import Path
from typing import Final

from jalon.specs.language.faults import Fault, Report, Span, listed, suggest
from jalon.specs.language.outline import Line, outline
from jalon.specs.language.parsing import Node
from jalon.specs.language.reading import Unreadable, read_bytes
from jalon.specs.text import InvalidFile

MAX_SOURCE_BYTES: Final = 4 * 2**20

_START: Final = Span((1, 0, 1))
_MODULE_LINE: Final = re.compile(r"^module\s+([\w.]+)", re.MULTILINE)


class Source:
    """`imported` has each module that it names and that was found."""

    def __init__(self, path: Path, found: list[Fault]) -> None:
        self.path = path
        self.report = Report(str(path), found)
        self.report.lines = _read_lines(path, self.report)
        self.root = outline(self.report)
        self.imported: dict[str, Source] = {}
        self.name = self._name()

    def _name(self) -> str:
        lines, declared = self.root.held, self.root.all("module")
        if self.report.lines and (not lines or lines[0].kind not in ("module", "unread")):
            message, hint = "A source must start with its `module` line.", "Write `module my.name` first."
            self.report(lines[0] if lines else _START, "AstError", message, hint)
        for line in declared[1:]:
            self.report(line, "DuplicateDefinition", "A file holds one module.", "Give this one a file of its own.")
        return declared[0].parts[0].text if declared else ""


def _read_lines(path: Path, report: Report) -> list[str]:
    """None of them, after a fault."""
    data = read_bytes(path, MAX_SOURCE_BYTES + 1)
    if len(data) > MAX_SOURCE_BYTES:
        report(_START, "SourceTooLarge", "This source is over 4 MiB, which is the limit.", "Split it into modules.")
        return []
    if b"\0" in data[:4]:
        report(_START, "InvalidEncoding", "This file is UTF-16 or binary, not UTF-8 text.", "Save it as UTF-8.")
        return []
    try:
        return re.split(r"\r\n?|\n", data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode().split("\n")
        at = Span((len(before), len(before[-1]), len(before[-1]) + 1))
        report(at, "InvalidEncoding", "This file is not UTF-8 text.", "Save it as UTF-8.")
        return []


class Sources:
    """`ordered` has each module after those that it imports, and so the `entry` last."""

    def __init__(self, path: Path, root: Path | None, found: list[Fault]) -> None:
        if root is not None and not os.path.isdir(root):
            raise InvalidFile(f"The source root {root} is not a folder. Give the one that holds the modules.")
        self.entry = Source(path, found)
        self.root = root or _root_of(self.entry)
        self.ordered: list[Source] = []
        self._found = found
        self._by_name: dict[str, Source | None] = {self.entry.name: self.entry}
        self._folders: dict[Path, dict[str, list[Path]]] = {}
        self._follow_imports()

    def relative(self, source: Source) -> str:
        path, root = Path(os.path.abspath(source.path)), os.path.abspath(self.root)
        name = path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name
        return name.encode(errors="replace").decode()

    def _follow_imports(self) -> None:
        trail = {self.entry: iter(self.entry.root.all("import"))}
        while trail:
            source = next(reversed(trail))
            line: Line | None = next(trail[source], None)
            if line is None:
                self.ordered.append(trail.popitem()[0])
                continue
            named = line.parts[-1]
            if is_new := named.text not in self._by_name:
                self._by_name[named.text] = self._find(named, source)
            if (other := self._by_name[named.text]) in trail:
                names = [it.name for it in trail]
                circle = " -> ".join([*names[names.index(named.text) :], named.text])
                hint = "Move what they share into a module that imports none of them."
                source.report(named, "ImportCycleDetected", f"These modules import each other: {circle}.", hint)
            elif other:
                source.imported[named.text] = other
                if is_new:
                    trail[other] = iter(other.root.all("import"))

    def _find(self, named: Node, importer: Source) -> Source | None:
        # The grammar allows only words in a module's name, so this path can't leave the root.
        name, path = named.text, self.root / f"{named.text.replace('.', '/')}.tb"
        if not os.path.isfile(path):
            beside = self._modules_in(importer.path.parent)
            if name not in beside:
                known = {*beside, *self._modules_in(path.parent)} - {name, importer.name}
                hint = suggest(name, sorted(known), f"Write it as {path}, or give the source root that holds it.")
                importer.report(named, "ModuleNotFound", f"There is no module `{name}`.", hint)
                return None
            path, *others = beside[name]
            if others:
                message = f"{listed([it.name for it in beside[name]], 'and')} each declare `module {name}`."
                importer.report(named, "AmbiguousModule", message, "Rename all of these modules but one.")
                return None
        try:
            source = Source(path, self._found)
        except Unreadable as error:
            importer.report(named, "ModuleNotFound", f"The module `{name}` can't be read.", str(error))
            return None
        if source.name and source.name != name:
            message = f"{path} declares `module {source.name}`, not `{name}`."
            importer.report(named, "ModuleNameMismatch", message, "Make the two names the same.")
        return source if source.name == name else None

    def _modules_in(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._folders:
            modules = self._folders[folder] = {}
            for path in sorted(folder.glob("*.tb")) if os.path.isdir(folder) else ():
                try:
                    text = read_bytes(path, MAX_SOURCE_BYTES).decode("utf-8-sig", errors="replace")
                except Unreadable:
                    continue
                if line := _MODULE_LINE.search(text):
                    modules.setdefault(line[1], []).append(path)
        return self._folders[folder]


def _root_of(entry: Source) -> Path:
    """`src` for `src/a/b.tb` with `module a.b`, and otherwise the file's own folder."""
    words, whole = entry.name.split("."), Path(os.path.abspath(entry.path))
    if [*whole.parent.parts, whole.stem][-len(words) :] != words:
        return entry.path.parent
    return Path(os.path.normpath(entry.path.parent.joinpath(*[".."] * (len(words) - 1))))

"""Finding and reading a module and all that it imports."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from jalon.specs.folders import is_home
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

    def __init__(self, path: Path, roots: Sequence[Path], found: list[Fault]) -> None:
        for root in roots:
            if not os.path.isdir(root):
                raise InvalidFile(f"The source root {root} is not a folder. Give the one that holds the modules.")
        self.entry = Source(path, found)
        self._roots = list(roots) or [_root_of(self.entry)]
        self.ordered: list[Source] = []
        self._found = found
        self._by_name: dict[str, Source | None] = {self.entry.name: self.entry}
        self._folders: dict[Path, dict[str, list[Path]]] = {}
        self._searched = list(self._roots)
        self._follow_imports()

    def relative(self, source: Source) -> str:
        path, roots = Path(os.path.abspath(source.path)), map(os.path.abspath, self._searched)
        name = next((path.relative_to(root).as_posix() for root in roots if path.is_relative_to(root)), path.name)
        return name.encode(errors="replace").decode()

    @functools.cached_property
    def _packages(self) -> list[Path]:
        """Each `packages/*/src` of the roots, and of the nearest folder above the entry that has any."""
        found = [package for root in self._roots for package in _packages_in(root)]
        return found + _packages_above(self.entry.path)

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

    def _locate(self, named: Node, importer: Source) -> Path | None:
        """Under the first root that has it, or else beside the importer, or else in one package."""
        # The grammar allows only words in a module's name, so this path can't leave a root.
        name, file = named.text, f"{named.text.replace('.', '/')}.tb"
        if path := next((root / file for root in self._roots if os.path.isfile(root / file)), None):
            return path
        beside = self._modules_in(importer.path.parent)
        if len(files := beside.get(name, [])) == 1:
            return files[0]
        # By their real paths, since one package may be reached in two ways.
        holders = list({os.path.realpath(it): it for it in self._packages if os.path.isfile(it / file)}.values())
        if files:
            message = f"{listed([it.name for it in files], 'and')} each declare `module {name}`."
            importer.report(named, "AmbiguousModule", message, "Rename all of these modules but one.")
        elif len(holders) > 1:
            message = f"{listed(map(str, holders), 'and')} each hold {file}."
            hint = "Rename all of these modules but one, or give the folder that you mean as a source root."
            importer.report(named, "AmbiguousModule", message, hint)
        elif holders:
            self._searched += holders
            return holders[0] / file
        else:
            folders = [(root / file).parent for root in (*self._roots, *self._packages)]
            known = {*beside, *(it for folder in folders for it in self._modules_in(folder))} - {name, importer.name}
            advice = f"Write it as {self._roots[0] / file}, or give the source root that holds it."
            importer.report(
                named, "ModuleNotFound", f"There is no module `{name}`.", suggest(name, sorted(known), advice)
            )
        return None

    def _find(self, named: Node, importer: Source) -> Source | None:
        name = named.text
        if (path := self._locate(named, importer)) is None:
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


def _packages_in(folder: Path) -> list[Path]:
    try:
        names = sorted(name for name in os.listdir(folder / "packages") if not name.startswith("."))
    except OSError:
        return []
    return [src for name in names if os.path.isdir(src := folder / "packages" / name / "src")]


def _packages_above(file: Path) -> list[Path]:
    """The search ends at the repository or at home, so that another project's modules are not taken."""
    for folder in Path(os.path.abspath(file)).parents:
        if found := _packages_in(folder if file.is_absolute() else Path(os.path.relpath(folder))):
            return found
        if is_home(folder) or os.path.exists(folder / ".git"):
            break
    return []


def _root_of(entry: Source) -> Path:
    """`src` for `src/a/b.tb` with `module a.b`, and otherwise the file's own folder."""
    words, whole = entry.name.split("."), Path(os.path.abspath(entry.path))
    if [*whole.parent.parts, whole.stem][-len(words) :] != words:
        return entry.path.parent
    return Path(os.path.normpath(entry.path.parent.joinpath(*[".."] * (len(words) - 1))))

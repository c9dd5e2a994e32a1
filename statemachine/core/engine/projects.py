"""Keeping two projects apart in one process, which has a single working directory and one module of each name."""

import ast
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from jalon.statemachine.core.errors import InvalidInput

ELSEWHERE: Final = "Resume it with `jalon resume` or a worker, which give each project a process of its own."

# The folders that were put on the path to load a run's code, each with the files that it was put there for.
_added: dict[str, set[str]] = {}


def is_on_own_path(root: str) -> bool:
    """Whether the program could import from this folder by itself."""
    return root not in _added and os.path.realpath(root) in map(os.path.realpath, sys.path)


def add_to_path(folder: str, file: str = "", *, first: bool = True) -> None:
    """Let `file` import its neighbours in `folder`, unless it or an earlier file would then get the other's."""
    if file:
        _refuse_if_mixed(file, folder)
    if folder not in sys.path:
        sys.path.insert(0 if first else len(sys.path), folder)
        _added.setdefault(folder, set())
    if file and folder in _added:
        _added[folder].add(file)


def _refuse_if_mixed(file: str, root: str) -> None:
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    names = set() if root.startswith(libraries) else _modules_in(root)
    taken = {
        top: found
        for name, module in sys.modules.copy().items()
        if (top := name.partition(".")[0]) in names
        and (found := getattr(module, "__file__", None))
        and not found.startswith(libraries)
        and _has_another(root, name, found)
    }
    clashes = {name: taken[name] for name in taken.keys() & _imports_of(file, root)} if taken else {}
    for folder, files in _added.items():
        if files and folder != root and folder in sys.path and (shared := names & _modules_in(folder)):
            wanted = _imports_of(file, root).union(*(_imports_of(earlier, folder) for earlier in files))
            unsettled = (name for name in shared & wanted if not getattr(sys.modules.get(name), "__file__", None))
            clashes |= dict.fromkeys(set(unsettled) - sys.stdlib_module_names, folder)
    for name, other in sorted(clashes.items()):
        raise InvalidInput(
            f"{file} can't be loaded into this process: its folder has a module `{name}`, and the process has "
            f"another of that name, from {other}. {ELSEWHERE} If both are one project's, rename one."
        )


def _modules_in(folder: str) -> set[str]:
    """The names that could be imported from a folder. Every subfolder counts, even with no `__init__.py`."""
    return {path.stem for path in Path(folder).glob("*") if path.suffix == ".py" or not path.suffix}


def _has_another(root: str, name: str, file: str) -> bool:
    place = Path(root, *name.split("."))
    own = [path.resolve() for path in (place / "__init__.py", Path(f"{place}.py")) if path.is_file()]
    return bool(own) and Path(file).resolve() not in own


def _imports_of(file: str, root: str) -> set[str]:
    """The top-level modules that a file imports, even inside a function, or through others in `root`."""
    parts = Path(file).relative_to(root).parts
    names, unread = set(parts[:1] if len(parts) > 1 else ()), [Path(file)]
    for path in unread:
        for name in set(_read_imports(path)) - names:
            names.add(name)
            unread += [Path(root, f"{name}.py"), *Path(root, name).rglob("*.py")]
    return names


def _read_imports(file: Path) -> Iterator[str]:
    # Importing it will say what is wrong with it.
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]

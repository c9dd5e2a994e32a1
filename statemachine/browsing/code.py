"""Whether a run's code could be loaded here, as far as that can be told without importing it."""

import functools
import importlib.util
import os
import symtable
from pathlib import Path

from jalon.journal.format.entries import RunCreated


def why_unloadable(created: RunCreated) -> str:
    """Empty if nothing is known to be wrong. Looking at a page must run none of a user's code, not even its imports."""
    target = created.target.needs or created.target
    if target.served_name:
        return ""
    if not os.path.isdir(created.cwd):
        return f"its folder, {created.cwd}, is gone"
    if target.kind != "python":
        return ""
    if not target.file or "<locals>" in target.name:
        return "only the program that defines its workflow has it"
    try:
        stat = os.stat(target.file)
        return _problem_in(target.file, target.name.partition(".")[0], (stat.st_mtime_ns, stat.st_size))
    except FileNotFoundError:
        is_installed = "." in target.module and importlib.util.find_spec(target.module.partition(".")[0])
        return "" if is_installed else f"{target.file} is gone"
    except OSError as error:
        return f"{target.file} can't be read ({error.strerror})"


@functools.lru_cache(maxsize=256)
def _problem_in(file: str, name: str, version: tuple[int, int]) -> str:
    try:
        source = importlib.util.decode_source(Path(file).read_bytes())
        names = symtable.symtable(source, file, "exec").get_identifiers()
    except (SyntaxError, ValueError) as error:
        return f"{file} has an error: {error}"
    return "" if name in names or "import *" in source else f"{file} no longer has {name}"

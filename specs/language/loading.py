"""A program from its source or its compiled file, and that file from a program."""

import codecs
import gc
import os
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

import msgspec

from jalon.specs.language.compiled import FORMAT, VERSION, Program
from jalon.specs.language.reading import MAX_COMPILED_BYTES, read_bytes
from jalon.specs.text import InvalidFile

Roots = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


class _File(msgspec.Struct):
    version: str = ""
    digest: str = ""
    program: msgspec.Raw = msgspec.Raw(b"null")


def list_roots(given: Roots) -> list[str]:
    """From none, one or several."""
    several = [given] if isinstance(given, str | os.PathLike) else given or []
    return [os.fspath(root) for root in several]


def _is_compiled(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".json"


def warn_of_roots(path: str | Path, source_root: Roots) -> list[str]:
    if source_root and _is_compiled(path):
        return [f"The source root is ignored: {path} is compiled, and holds all that it imports."]
    return []


def load_program(path: str | Path, *, source_root: Roots = None, warnings: list[str] | None = None) -> Program:
    """From a compiled file if its name ends in `.json`, and otherwise from a source. Raises InvalidFile."""
    if not _is_compiled(path):
        return compile_file(path, source_root=source_root, warnings=warnings)
    program = _load_compiled(Path(path))
    if warnings is not None:
        warnings += (*program.warnings, *warn_of_roots(path, source_root))
    return program


def compile_file(path: str | Path, *, source_root: Roots = None, warnings: list[str] | None = None) -> Program:
    """Raises Faults with all that is wrong in it and its imports, or InvalidFile if it can't be opened.

    `warnings` is added to even if there are faults. It names files as faults do, by paths that can be opened.
    """
    from jalon.specs.language.checker import check

    # A source's trees all live to the end, and collections that went over them would take two thirds of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        roots = [Path(os.path.expanduser(root)) for root in list_roots(source_root)]
        return check(Path(path), roots, [] if warnings is None else warnings)
    finally:
        if was_collecting:
            gc.enable()


def dump(program: Program) -> bytes:
    """The same bytes for the same sources, wherever they are."""
    body = msgspec.json.encode(program)
    return msgspec.json.encode(_File(program.version, _digest(body), msgspec.Raw(body))) + b"\n"


def _digest(body: bytes | msgspec.Raw) -> str:
    """Blind to the layout, which editors and version control may change."""
    return f"sha256:{sha256(msgspec.json.format(bytes(body), indent=-1)).hexdigest()}"


def _load_compiled(path: Path) -> Program:
    again = "Compile its .tb source again with `jalon compile`."
    data = read_bytes(path, MAX_COMPILED_BYTES + 1).removeprefix(codecs.BOM_UTF8)
    if len(data) > MAX_COMPILED_BYTES:
        raise InvalidFile(f"{path} is over {MAX_COMPILED_BYTES >> 20} MiB, the limit for a compiled program.")
    try:
        file = msgspec.json.decode(data, type=_File)
        if not file.version.startswith(f"{FORMAT}-"):
            raise InvalidFile(f"{path} is not a program that Jalon compiled. Give the .tb source instead.")
        if file.version != VERSION:
            raise InvalidFile(f"{path} is in the format {file.version!r:.40}, and this Jalon reads {VERSION}. {again}")
        if file.digest != _digest(file.program):
            raise InvalidFile(f"{path} was edited or damaged: it doesn't match its digest. {again}")
        return msgspec.json.decode(file.program, type=Program)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidFile(f"{path} is damaged, or is not a compiled program ({error}). {again}") from None

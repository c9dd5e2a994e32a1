"""A program from its source or its compiled file, and that file from a program."""

import codecs
import gc
from hashlib import sha256
from pathlib import Path

import msgspec

from jalon.specs.language.compiled import FORMAT, VERSION, Program
from jalon.specs.language.reading import MAX_COMPILED_BYTES, read_bytes
from jalon.specs.text import InvalidFile


class _File(msgspec.Struct):
    version: str = ""
    digest: str = ""
    program: msgspec.Raw = msgspec.Raw(b"null")


def load_program(path: str | Path, *, source_root: str | Path | None = None) -> Program:
    """From a compiled file if its name ends in `.json`, and otherwise from a source. Raises InvalidFile."""
    path = Path(path)
    return _load_compiled(path) if path.suffix.lower() == ".json" else compile_file(path, source_root=source_root)


def compile_file(path: str | Path, *, source_root: str | Path | None = None) -> Program:
    """Raises Faults with all that is wrong in it and its imports, or InvalidFile if it can't be opened."""
    from jalon.specs.language.checker import check

    # A source's trees all live to the end, and collections that went over them would take two thirds of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return check(Path(path), None if source_root is None else Path(source_root))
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

"""`compile`, and the flags that a `.tb` program adds to the commands that run one."""

import functools
import json
import os
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final, TypeVar, cast

import msgspec
import typer

from jalon.cli import inputs
from jalon.cli.terminal import complain_of, line, note, print_json, show, warning_lines
from jalon.common.files import write_whole
from jalon.journal.values.codec import JSON
from jalon.specs.text import InvalidFile
from jalon.statemachine.core.errors import InvalidInput

if TYPE_CHECKING:
    from jalon.specs.language.compiled import Program
    from jalon.statemachine.strategies.launch import LoadedProgram

F = TypeVar("F", bound=Callable[..., Any])
# The flags that were given, by the names of their parameters.
ProgramFlags = dict[str, Any]

commands = typer.Typer()

_SUFFIXES: Final = (".tb", ".json")
_PATHS: Final = ("manifest", "secrets", "resource_bindings", "agent_decision_provider")


def _flag(metavar: str, help: str, kind: Any = str) -> Any:
    return Annotated[kind | None, typer.Option(metavar=metavar, help=f".tb: {help}")]


SourceRoot = Annotated[
    list[str] | None, typer.Option(metavar="DIR", help=".tb: where imported modules are. Repeatable; the first wins.")
]
HostFile = Annotated[str | None, typer.Option(metavar="FILE", help=".tb: also check this file, as a run would.")]
_FLAGS: Final = {
    "entry": _flag("NAME", "the strategy to run, by name or reference."),
    "manifest": _flag("FILE", "binds tools to handlers, with their grants."),
    "secrets": _flag("FILE", "says where each secret's value is."),
    "resource_bindings": _flag("FILE", "says what each memory is."),
    "agent_decision_provider": _flag("FILE", "a .py or .mjs file that decides for the agents."),
    "max_agent_steps": _flag("N", "steps before an agent must answer. Default: 8.", int),
    "parallel_limits_json": _flag("JSON", """the host's limits, as in '{"maxExternalCalls": 2}'."""),
    "human_decisions_json": _flag("JSON", """approvals decided by their places, as in '{"/:2": "approved"}'."""),
    "initiator": Annotated[
        str | None, typer.Option(metavar="NAME", help="Who starts the run, for distinct_from. Default: your account.")
    ],
    "source_root": SourceRoot,
}


def expand_parameter(name: str, flags: Sequence[Parameter], collect: Callable[..., object]) -> Callable[[F], F]:
    """A decorator that gives a command `flags` in place of its parameter `name`, which gets `collect(**flags)`."""

    def decorate(command: F) -> F:
        @functools.wraps(command)
        def wrapper(**given: Any) -> Any:
            value = collect(**{flag.name: given.pop(flag.name) for flag in flags})
            return command(**given, **{name: value})

        parameters = [
            parameter.replace(kind=Parameter.KEYWORD_ONLY)
            for own in signature(command).parameters.values()
            for parameter in (flags if own.name == name else [own])
        ]
        wrapper.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return cast(F, wrapper)

    return decorate


with_program_flags: Final = expand_parameter(
    "program",
    [Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=flag) for name, flag in _FLAGS.items()],
    lambda **flags: {name: value for name, value in flags.items() if value is not None},
)


def split(target: str) -> tuple[str, str | None] | None:
    """The file and the entry, if the target is a program. An entry's reference has a colon of its own."""
    for suffix in _SUFFIXES:
        if target.lower().endswith(suffix):
            return target, None
        if (end := target.lower().find(f"{suffix}:")) > 0:
            return target[: end + len(suffix)], target[end + len(suffix) + 1 :]
    return None


def refuse_flags(flags: ProgramFlags) -> None:
    for name in flags:
        raise InvalidInput(f"--{name.replace('_', '-')} is for a .tb program, and this target is not one.")


def read_flags(flags: ProgramFlags) -> dict[str, Any]:
    """As the library takes them."""
    options = {}
    for name, value in flags.items():
        is_json = name.endswith("_json")
        flag = f"--{name.replace('_', '-')}"
        options[name.removesuffix("_json")] = JSON.load(inputs.read_json(value, flag)) if is_json else value
    return options


def flags_of(options: dict[str, Any]) -> ProgramFlags:
    """The flags that would give these recorded options."""
    flags = {f"{name}_json": json.dumps(value) for name, value in options.items() if isinstance(value, dict)}
    return flags | {name: value for name, value in options.items() if not isinstance(value, dict)}


def from_here(flags: ProgramFlags) -> ProgramFlags:
    """With paths that mean the same in any folder."""
    from jalon.specs.language.loading import list_roots

    def whole(path: str) -> str:
        return os.path.abspath(os.path.expanduser(path))

    roots = {"source_root": list(map(whole, list_roots(flags["source_root"])))} if "source_root" in flags else {}
    return flags | {name: whole(flags[name]) for name in _PATHS if name in flags} | roots


def open_program(
    target: str, flags: ProgramFlags, model: str | None, *, warns: bool = True
) -> tuple["LoadedProgram", str | None]:
    """The compiled program, and the entry that was named."""
    from jalon.statemachine.strategies.launch import LoadedProgram, read_options

    file, named = split(target) or (target, None)
    options = read_flags(flags)
    entry = options.pop("entry", None)
    if named and entry and named != entry:
        raise InvalidInput(f"The target names {named}, and --entry names {entry}. Give one of them.")
    loaded = LoadedProgram(file, read_options(options | {"model": model}))
    if warns:
        show(warning_lines(loaded.warnings), stderr=True)
    return loaded, named or entry


def _examine(file: str, warnings: list[str], source_root: str | Sequence[str] | None, **files: str | None) -> "Program":
    """Raises InvalidFile, after adding the warnings that were found by then."""
    from jalon.specs.hosting.manifest import find_ignored
    from jalon.specs.language.loading import load_program

    program = load_program(file, source_root=source_root, warnings=warnings)
    paths = (files.get(name) for name in ("manifest", "secrets", "resource_bindings"))
    warnings += find_ignored(program, lambda given: Path(os.path.expanduser(given)), *paths)
    return program


def check_program(
    file: str, source_root: str | Sequence[str] | None, *, as_json: bool, **host_files: str | None
) -> bool:
    """`host_files` are any of `manifest`, `secrets` and `resource_bindings`."""
    from jalon.specs.language.faults import Faults

    warnings: list[str] = []
    found: dict[str, Any] = {"ok": False, "name": None, "errors": [], "warnings": warnings, "faults": []}
    failure = None
    try:
        found |= {"ok": True, "name": _examine(file, warnings, source_root, **host_files).module}
    except InvalidFile as error:
        failure, faults = error, error.faults if isinstance(error, Faults) else []
        found |= {"errors": [it.as_line() for it in faults] or [str(error)], "faults": msgspec.to_builtins(faults)}
    if as_json:
        print_json(found)
    else:
        show(warning_lines(warnings), stderr=True)
        complain_of(failure) if failure else show([line(f"{found['name']} is valid.")])
    return failure is None


@commands.command("compile")
def compile_program(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A .tb source.")],
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Default: beside it, as NAME.air.json.")] = None,
    source_root: SourceRoot = None,
    manifest: HostFile = None,
    secrets: HostFile = None,
    resource_bindings: HostFile = None,
) -> None:
    """Check a program and write its compiled form, which runs without its sources. Exits 1 on faults.

    Example: jalon compile refunds.tb --out refunds.air.json
    """
    from jalon.specs.language.compiled import FORMAT
    from jalon.specs.language.faults import Faults
    from jalon.specs.language.loading import dump
    from jalon.specs.language.reading import may_replace

    if file.lower().endswith(".json"):
        raise InvalidInput(f"{file} is not a source. Give the .tb file, or run a compiled one with `jalon run`.")
    written = Path(file).with_suffix(".air.json") if out is None and Path(file).name else Path(out or "")
    if written.suffix.lower() != ".json":
        raise InvalidInput(f"--out must end in .json, as in program.air.json, and {written} doesn't.")
    if not written.name.lower().endswith(".air.json") and not may_replace(written, FORMAT):
        raise InvalidInput(f"{written} is not a compiled program, so it is kept. Choose another --out, or delete it.")
    warnings: list[str] = []
    host_files = {"manifest": manifest, "secrets": secrets, "resource_bindings": resource_bindings}
    try:
        program = _examine(file, warnings, source_root, **host_files)
    except Faults as faults:
        complain_of(faults)
        raise typer.Exit(1) from None
    finally:
        show(warning_lines(warnings), stderr=True)
    try:
        write_whole(written, dump(program))
    except OSError as error:
        raise InvalidInput(f"Can't write {written}: {error.strerror}. Choose another --out.") from None
    note(f"Wrote {written}.")

"""The host's three files: the manifest of tools' handlers and authority, the resource bindings, and the secrets."""

from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from jalon.specs.hosting.files import Ignored, convert, convert_each, note_unknown, read_versioned
from jalon.specs.language.compiled import Access, Program
from jalon.specs.text import InvalidFile

Count = Annotated[int, Meta(ge=1, le=2**53 - 1)]
_LimitName = Literal["max_steps", "max_tool_calls", "max_agent_invocations", "max_provider_calls", "max_run_ms"]


class ProcessHandler(Struct, frozen=True, tag="process", tag_field="kind"):
    command: Annotated[str, Meta(min_length=1)]
    args: tuple[str, ...] = ()
    cwd: str = "."


class PythonHandler(Struct, frozen=True, tag="python", tag_field="kind"):
    target: Annotated[str, Meta(pattern=r"^.+\.py:\w+$")]
    reconcile: Annotated[str, Meta(pattern=r"^.+\.py:\w+$")] | None = None


class Contract(Struct, frozen=True):
    kind: Literal["none", "external_write"]
    retry_mode: Literal["none", "idempotency_key", "reconcile"] = "none"


class MemoryGrant(Struct, frozen=True):
    ref: str
    access: Access


class Binding(Struct, frozen=True):
    handler: ProcessHandler | PythonHandler
    effect_contract: Contract | None = None
    grants: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    memories: tuple[MemoryGrant, ...] = ()
    timeout_ms: Annotated[int, Meta(ge=1, le=86_400_000)] = 30_000
    max_payload_bytes: Annotated[int, Meta(ge=1, le=32 * 2**20)] = 2**20


class Manifest(Struct, frozen=True):
    """Handlers' paths start from `folder`."""

    folder: Path = Path()
    bindings: dict[str, Binding] = {}
    agent_secret_scopes: dict[str, list[str]] = {}
    run_limits: dict[str, int] = {}


def read_manifest(path: Path, ignored: Ignored = None) -> Manifest:
    keys = ("bindings", "agent_secret_scopes", "run_limits")
    document = read_versioned(path, "manifest_version", "touba-manifest-v1", keys, ignored)
    limits = convert(document.get("run_limits", {}), dict[_LimitName, Count], path, "`run_limits`")
    return Manifest(
        path.parent,
        convert_each(document, "bindings", Binding, path, ignored),
        convert_each(document, "agent_secret_scopes", list[str], path, ignored),
        {str(name): limit for name, limit in limits.items()},
    )


class _Limits(Struct, frozen=True, omit_defaults=True):
    max_payload_bytes: Count | None = None
    timeout_ms: Count | None = None


class Resource(Struct, frozen=True):
    kind: str = ""
    provider: str = ""
    config: dict[str, Any] = {}
    grants: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    limits: _Limits = _Limits()


def read_resources(path: Path, ignored: Ignored = None) -> dict[str, Resource]:
    version = "touba-resource-bindings-v1"
    document = read_versioned(path, "resource_bindings_schema_version", version, ["resources"], ignored)
    return convert_each(document, "resources", Resource, path, ignored)


class Source(Struct, frozen=True):
    """Where a secret's value is: in an environment variable, or else in a file. The secrets file never holds one."""

    variable: str = ""
    file: Path | None = None


def read_secrets(path: Path, ignored: Ignored = None) -> dict[str, Source]:
    document = read_versioned(path, "secrets_version", "touba-secrets-v1", ["secrets"], ignored)
    entries = convert(document.get("secrets", {}), dict[str, Any], path, "`secrets`")
    return {handle: _source(path, handle, entry, ignored) for handle, entry in entries.items()}


def _source(path: Path, handle: str, entry: Any, ignored: Ignored) -> Source:
    match entry:
        case {"source": "env", "name": str(name)} if name and name.isprintable():
            note_unknown(entry, ("source", "name"), f"in {handle!r}: ", ignored)
            return Source(variable=name)
        case {"source": "file", "path": str(file)} if file and file.isprintable():
            note_unknown(entry, ("source", "path"), f"in {handle!r}: ", ignored)
            return Source(file=path.parent / file)
    # What was written is not repeated: it may be the secret itself.
    raise InvalidFile(
        f'{path}: write {handle!r} as {{"source": "env", "name": "VARIABLE"}} or {{"source": "file", "path": "FILE"}}.'
    )


def find_ignored(
    program: Program, locate: Callable[[str], Path], manifest: str | None, secrets: str | None, resources: str | None
) -> list[str]:
    """A warning for each thing in these files that this program's run won't act on. Raises InvalidFile."""
    found: dict[str, list[str]] = {}
    if manifest:
        ignored = found.setdefault(manifest, [])
        read = read_manifest(locate(manifest), ignored)
        ignored += (line for ref, binding in read.bindings.items() for line in _idle_in(ref, binding))
        ignored += _strays(program, "bindings", read.bindings, ["tool"])
        ignored += _strays(program, "agent_secret_scopes", read.agent_secret_scopes, ["agent"])
    if secrets:
        read_secrets(locate(secrets), found.setdefault(secrets, []))
    if resources:
        ignored = found.setdefault(resources, [])
        bound = read_resources(locate(resources), ignored)
        ignored += _strays(program, "resources", bound, ["memory", "tool"])
    return [f"{file}: {line}" for file, lines in found.items() for line in dict.fromkeys(lines)]


def _idle_in(ref: str, binding: Binding) -> Iterator[str]:
    contract, handler = binding.effect_contract or Contract("none"), binding.handler
    writes = contract.kind == "external_write"
    if contract.retry_mode != "none" and not writes:
        yield f"""in {ref!r}: 'retry_mode' is ignored: it is for the kind "external_write"."""
    if isinstance(handler, PythonHandler) and handler.reconcile and not (writes and contract.retry_mode == "reconcile"):
        yield f"""in {ref!r}: 'reconcile' is never called: it is for a write with "retry_mode": "reconcile"."""


def _strays(program: Program, key: str, refs: Iterable[str], kinds: Collection[str]) -> Iterator[str]:
    """Several programs may share a file, so nothing is held against a reference into another one's module."""
    declared = {*program.routines, *program.memories}
    modules = {program.module, *map(_module_of, declared)}
    for ref in refs:
        if ref.partition(":")[0] not in kinds or "/" not in ref:
            forms = " or ".join(f"{kind}:module/Name" for kind in kinds)
            yield f"in `{key}`: {ref!r} is ignored: write it as {forms}."
        elif ref not in declared and _module_of(ref) in modules:
            yield f"in `{key}`: {ref!r} is ignored: {_module_of(ref)} declares no such {ref.partition(':')[0]}."


def _module_of(ref: str) -> str:
    return ref.partition(":")[2].partition("/")[0]

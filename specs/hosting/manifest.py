"""The host's three files: the manifest of tools' handlers and authority, the resource bindings, and the secrets."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from jalon.specs.hosting.files import convert, convert_each, read_versioned
from jalon.specs.language.compiled import Access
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


def read_manifest(path: Path) -> Manifest:
    keys = ("bindings", "agent_secret_scopes", "run_limits")
    document = read_versioned(path, "manifest_version", "touba-manifest-v1", keys)
    limits = convert(document.get("run_limits", {}), dict[_LimitName, Count], path, "`run_limits`")
    return Manifest(
        path.parent,
        convert_each(document, "bindings", Binding, path),
        convert_each(document, "agent_secret_scopes", list[str], path),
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


def read_resources(path: Path) -> dict[str, Resource]:
    document = read_versioned(path, "resource_bindings_schema_version", "touba-resource-bindings-v1", ["resources"])
    return convert_each(document, "resources", Resource, path)


class Source(Struct, frozen=True):
    """Where a secret's value is: in an environment variable, or else in a file. The secrets file never holds one."""

    variable: str = ""
    file: Path | None = None


def read_secrets(path: Path) -> dict[str, Source]:
    document = read_versioned(path, "secrets_version", "touba-secrets-v1", ["secrets"])
    entries = convert(document.get("secrets", {}), dict[str, Any], path, "`secrets`")
    return {handle: _source(path, handle, entry) for handle, entry in entries.items()}


def _source(path: Path, handle: str, entry: object) -> Source:
    match entry:
        case {"source": "env", "name": str(name)} if name and name.isprintable():
            return Source(variable=name)
        case {"source": "file", "path": str(file)} if file and file.isprintable():
            return Source(file=path.parent / file)
    # What was written is not repeated: it may be the secret itself.
    raise InvalidFile(
        f'{path}: write {handle!r} as {{"source": "env", "name": "VARIABLE"}} or {{"source": "file", "path": "FILE"}}.'
    )

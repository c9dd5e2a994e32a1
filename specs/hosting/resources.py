"""Resource bindings: what a memory is on this host. Handlers get them as they are written."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from jalon.specs.hosting.files import convert_each, read_versioned
from jalon.specs.hosting.manifest import Count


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

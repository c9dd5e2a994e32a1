"""The `sandbox` setting: what the commands of agents may write and reach."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from jalon.specs.text import InvalidFile

_EXAMPLE = '{"enabled": true, "network": false, "filesystem": {"allowWrite": ["~/.cache"]}}'
# Claude Code's, where Jalon always does the stricter thing.
_ALREADY_SO = ("failIfUnavailable", "allowUnsandboxedCommands")


class Sandbox(Struct, frozen=True):
    """Paths are as written: absolute, under `~`, or relative to the project's root."""

    is_enabled: bool = False
    has_network: bool = False
    writable: tuple[str, ...] = ()
    read_only: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()


class _Files(Struct, rename="camel"):
    allow_write: list[str] = []
    deny_write: list[str] = []
    deny_read: list[str] = []


class _Written(Struct):
    enabled: bool = False
    network: bool | dict[str, Any] | None = None
    filesystem: _Files = msgspec.field(default_factory=_Files)


def add_sandbox(so_far: Sandbox, value: Any, path: Path, warnings: list[str]) -> Sandbox:
    """A later file can't turn the sandbox off."""
    if value is None:
        return so_far
    try:
        written = msgspec.convert(value, _Written)
    except msgspec.ValidationError as error:
        raise InvalidFile(f"{path}: `sandbox` can't be read: {error}. Write it like {_EXAMPLE}.") from None
    ignored = [key for key in value if key not in (*_Written.__struct_fields__, *_ALREADY_SO)]
    if any(key.lower().startswith("enabl") for key in ignored) and "enabled" not in value:
        raise InvalidFile(f"{path}: the sandbox would be off. Write it like {_EXAMPLE}.")
    warnings += [f"{path}: `sandbox.{key}` is ignored." for key in ignored]
    network, files = written.network, written.filesystem
    if isinstance(network, dict):
        network = network.get("allowedDomains") == ["*"] and not network.get("deniedDomains")
        if written.network and not network:
            warnings.append(f'{path}: the sandbox allows no single hosts, so it has no network. Set "network": true.')
    return Sandbox(
        so_far.is_enabled or written.enabled,
        so_far.has_network if network is None else network,
        (*so_far.writable, *files.allow_write),
        (*so_far.read_only, *files.deny_write),
        (*so_far.hidden, *files.deny_read),
    )

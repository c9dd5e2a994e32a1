"""What front ends share to reach the outside world: MCP servers, process locks and secrets."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Final, NoReturn

from jalon.journal.format.chain import KEY_VARIABLE
from jalon.journal.location import journal_secrets
from jalon.providers.mcp import McpServers, check_prefixes
from jalon.providers.processes import wait_until_gone
from jalon.providers.redaction import Secrets
from jalon.providers.tools.background import GONE, BackgroundCommands
from jalon.providers.tools.workspace import Workspace
from jalon.specs.endpoint import KEY_VARIABLES, keys_in_settings
from jalon.specs.mcp import McpServer, read_mcp_servers
from jalon.specs.project import Project
from jalon.specs.text import InvalidFile
from jalon.statemachine.core import frontend
from jalon.statemachine.core.frontend import OutcomeUnknown, current

# The variables that hold the keys of services which this process has been asked to call. Others may be a command's own.
KEYS_IN_USE: Final[set[str]] = set()


def secrets() -> Secrets:
    """The keys to hide from commands, models and the journal."""
    values, names = journal_secrets()
    variables = (*KEY_VARIABLES, *KEYS_IN_USE, KEY_VARIABLE, "JALON_UI_TOKEN", *names)
    return Secrets([*keys_in_settings(), *values], variables)


def process_lock(name: str) -> Path:
    """The file that a step's processes keep locked while they live, so that the run's next owner can wait for them."""
    return Path(f"{frontend.journal_path()}.locks") / f"processes-{name}"


@contextmanager
def command_lock() -> Iterator[Path]:
    """The process lock of the running step. Its command must have ended by the end of the block."""
    lock = process_lock(current().key)
    try:
        yield lock
    finally:
        lock.unlink(missing_ok=True)


async def outlast_command(*_: object, **__: object) -> NoReturn:
    """The `reconciler` of any command: wait for a copy that a killed engine left running, then open a doubt."""
    # Not `command_lock`: if this wait is cut short, the next one needs the file.
    await wait_until_gone(lock := process_lock(current().key))
    lock.unlink(missing_ok=True)
    raise OutcomeUnknown("Its processes have ended, and it may have done all, part or none of its work.")


async def background_commands() -> BackgroundCommands:
    """The run's, which last until it ends or parks."""
    cache, lock = frontend.run_cache(), process_lock(f"{frontend.run_history().created.nonce}-background")
    if BackgroundCommands not in cache.made:
        # Those of a killed engine may still hold a port or a file.
        await wait_until_gone(lock)
    return cache.get(BackgroundCommands, lambda: BackgroundCommands(lock))


def background_ending(id: str) -> str | None:
    """What became of a background command, in words. None while it runs."""
    commands: BackgroundCommands | None = frontend.run_cache().made.get(BackgroundCommands)
    return commands.ending(id) if commands else GONE.format(id=id)


def declared_servers(files: Sequence[str], warnings: list[str]) -> dict[str, McpServer]:
    servers: dict[str, McpServer] = {}
    for file in files:
        try:
            check_prefixes(merged := servers | read_mcp_servers(Path(file)))
            servers = merged
        except InvalidFile as error:
            warnings.append(str(error))
    return servers


class _McpHub:
    """A run's MCP servers, shared by its agents until it ends or parks."""

    def __init__(self, lock: Path) -> None:
        self._lock = lock
        self._first = asyncio.Lock()
        self._servers: dict[tuple[str, ...], McpServers] = {}

    async def servers(self, project: Project) -> McpServers:
        async with self._first:
            if not self._servers:
                # A killed engine's servers may still be acting on its last calls.
                await wait_until_gone(self._lock)
        key = (project.working_directory, *project.mcp_files)
        if key not in self._servers:
            workspace = Workspace(Path(project.working_directory), secrets=secrets())
            self._servers[key] = McpServers(declared_servers(project.mcp_files, []), workspace, lock_path=self._lock)
        return self._servers[key]

    def session_of(self, project: Project, server: str) -> str | None:
        servers = self._servers.get((project.working_directory, *project.mcp_files))
        return servers.session_of(server) if servers else None

    async def aclose(self) -> None:
        for servers in self._servers.values():
            await servers.aclose()
        self._lock.unlink(missing_ok=True)


def mcp_session(project: Project, server: str) -> str | None:
    """The id of the session that the server's latest call used. None if there was none since the run was resumed."""
    hub: _McpHub | None = frontend.run_cache().made.get(_McpHub)
    return hub.session_of(project, server) if hub else None


async def mcp_servers(project: Project) -> McpServers:
    hub = frontend.run_cache().get(_McpHub, lambda: _McpHub(process_lock(frontend.run_history().created.nonce)))
    return await hub.servers(project)

"""What front ends share to reach the outside world: model clients, MCP servers, process locks and secrets."""

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Final, NoReturn

from jalon.journal.format.chain import KEY_VARIABLE
from jalon.journal.location import journal_secrets
from jalon.providers.mcp import McpServers, check_prefixes
from jalon.providers.models.chat import ChatModel, api_root
from jalon.providers.models.errors import InvalidEndpoint, Retryable
from jalon.providers.models.messages import Model
from jalon.providers.models.scripted import ScriptedModel
from jalon.providers.processes import wait_until_gone
from jalon.providers.redaction import Secrets
from jalon.providers.tools.workspace import Workspace
from jalon.specs.endpoint import KEY_VARIABLES, NoEndpoint, find_endpoint, keys_in_settings
from jalon.specs.mcp import McpServer, read_mcp_servers
from jalon.specs.project import Project
from jalon.specs.settings import ModelLimiter, Settings, read_settings
from jalon.specs.text import InvalidFile
from jalon.statemachine.core import frontend
from jalon.statemachine.core.frontend import OutcomeUnknown, Retry, current

SCRIPTED: Final = "scripted:"
MODEL_RETRY: Final = Retry(6, wait=0.5, jitter=0.25, on=Retryable)
# By name. One is made again only when its settings change, since the latest to be made overrides other processes'.
_LIMITERS: Final[dict[str, tuple[ModelLimiter, frontend.ConfiguredLimiter]]] = {}


def secrets() -> Secrets:
    """The keys to hide from commands, models and the journal."""
    values, names = journal_secrets()
    return Secrets([*keys_in_settings(), *values], (*KEY_VARIABLES, KEY_VARIABLE, "JALON_UI_TOKEN", *names))


def anchored(model: str | None, folder: str) -> str | None:
    """The model's name as it is recorded. A script's path is made absolute, since a resume may start in any folder."""
    if model and model.startswith(SCRIPTED):
        script = os.path.abspath(Path(folder) / os.path.expanduser(model.removeprefix(SCRIPTED)))
        return SCRIPTED + frontend.recorded_path(script)
    return model


def check_model(model: str | None) -> None:
    """Raise before a run is recorded if the model has no address, or its script can't be read."""
    if model and model.startswith(SCRIPTED):
        ScriptedModel(Path(frontend.local_path(model.removeprefix(SCRIPTED))))
        return
    try:
        api_root(find_endpoint().url)
    except InvalidEndpoint as error:
        raise NoEndpoint(str(error)) from None


def model_client(model: str | None) -> Model:
    if model and model.startswith(SCRIPTED):
        script = Path(frontend.local_path(model.removeprefix(SCRIPTED)))
        return frontend.run_cache().get(script, lambda: ScriptedModel(script))
    endpoint, clients = find_endpoint(), frontend.engine_cache()
    return clients.get((endpoint.url, endpoint.api_key), lambda: ChatModel(endpoint.url, endpoint.api_key))


def model_limiters(read: Callable[[], Settings] = read_settings) -> list[frontend.ConfiguredLimiter]:
    """In workflow code, just before a call to a model: its limiters, by the settings as they are now."""
    recorded = frontend.next_recorded()
    if frontend.is_replay() or (
        isinstance(recorded, frontend.records.StepRecord) and recorded.status in ("done", "failed")
    ):
        return []
    try:
        listed = read().model_limiters
    except InvalidFile as error:
        raise frontend.halt(frontend.capture(error, note="Then resume the run")) from None
    for each in listed:
        if each.name not in _LIMITERS or _LIMITERS[each.name][0] != each:
            _LIMITERS[each.name] = each, frontend.ConfiguredLimiter(each.name, each.rate, each.concurrency)
    return [_LIMITERS[each.name][1] for each in listed]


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

    async def aclose(self) -> None:
        for servers in self._servers.values():
            await servers.aclose()
        self._lock.unlink(missing_ok=True)


async def mcp_servers(project: Project) -> McpServers:
    hub = frontend.run_cache().get(_McpHub, lambda: _McpHub(process_lock(frontend.run_history().created.nonce)))
    return await hub.servers(project)

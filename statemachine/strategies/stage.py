"""A program with what its host has given it, and where a call stands in it."""

import functools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, NamedTuple, cast

from jalon.providers.programs.vault import Vault
from jalon.specs.hosting.manifest import Manifest, Resource, read_manifest, read_resources, read_secrets
from jalon.specs.hosting.options import Options
from jalon.specs.language.compiled import Program
from jalon.specs.text import InvalidFile
from jalon.statemachine import connections
from jalon.statemachine.core.frontend import InvalidInput, Step, import_plug_in, local_path

_LOADING: Final = threading.RLock()


class Frame(NamedTuple):
    """`agent` is the nearest agent at or above the routine `ref`: its scopes alone count there."""

    ref: str
    depth: int = 1
    agent: str | None = None
    in_group: bool = False


@dataclass(eq=False)
class Stage:
    """The host's files are read again at each use, so that what they withdraw is withdrawn at once."""

    program: Program
    options: Options
    folder: Path

    def path(self, given: str) -> Path:
        return self.folder / local_path(os.path.expanduser(given))

    def manifest(self) -> Manifest:
        return read_manifest(self.path(self.options.manifest)) if self.options.manifest else Manifest()

    def resources(self) -> dict[str, Resource]:
        file = self.options.resource_bindings
        return read_resources(self.path(file)) if file else {}

    def vault(self) -> Vault:
        file = self.options.secrets
        return Vault(read_secrets(self.path(file)) if file else {}, connections.secrets())

    def check_files(self) -> Manifest:
        """Raises InvalidFile for the first that can't be used."""
        self.resources()
        self.vault()
        if (provider := self.options.agent_decision_provider) and not self.path(provider).is_file():
            raise InvalidFile(f"There is no decision provider {self.path(provider)}. Check the path.")
        return self.manifest()

    @functools.cached_property
    def locks(self) -> dict[str, str]:
        """A lock for each tool that writes memories. Tools that share one, even through a third, share it."""
        leader: dict[str, str] = {}

        def find(memory: str) -> str:
            while leader.setdefault(memory, memory) != memory:
                memory = leader[memory]
            return memory

        tools = {ref: routine for ref, routine in self.program.routines.items() if routine.kind == "tool"}
        written = {ref: [s.memory for s in tool.scopes if s.access == "write"] for ref, tool in tools.items()}
        for memories in written.values():
            for memory in memories:
                leader[find(memory)] = find(memories[0])
        return {ref: find(memories[0]) for ref, memories in written.items() if memories}


def load_function(file: Path, name: str) -> Callable[..., Any]:
    if not file.is_file():
        raise InvalidFile(f"There is no file {file}. Check the path.")
    try:
        # Steps come from several threads, and none may see a module that another is half-way through.
        with _LOADING:
            found = getattr(import_plug_in(str(file)), name, None)
    except InvalidInput as error:
        raise InvalidFile(str(error)) from None
    if not callable(found):
        raise InvalidFile(f"{file} has no function {name}. Define it.")
    return found.fn if isinstance(found, Step) else cast(Callable[..., Any], found)

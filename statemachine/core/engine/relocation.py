"""A project whose code is at another path on this machine than where its runs were recorded."""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from jalon.journal.format.entries import Target


class Relocation(NamedTuple):
    recorded: str = ""
    here: str = ""

    def path(self, path: str) -> str:
        if not (self.here and path and Path(path).is_relative_to(self.recorded)):
            return path
        return str(self.here / Path(path).relative_to(self.recorded))

    def target(self, target: Target) -> Target:
        if not self.here:
            return target
        needs = target.needs and self.target(target.needs)
        return replace(target, file=self.path(target.file), root=self.path(target.root), needs=needs)

    @property
    def back(self) -> "Relocation":
        """Runs started here record the project's usual path, which every other machine knows."""
        return Relocation(self.here, self.recorded)


# A worker sets it in each project's process.
current = Relocation()

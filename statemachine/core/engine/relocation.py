"""A project whose code is at another path on this machine than where its runs were recorded."""

import os
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from jalon.journal.format.entries import RunCreated, Target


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


def find(created: RunCreated, root: str) -> Relocation:
    """`root` stands for the highest folder above the run's file that gives a file under it, if there is one."""
    file, lowest = _own_file(created)
    folders = [Path(lowest), *Path(lowest).parents] if file and lowest else []
    for folder in reversed(folders):
        if os.path.exists((found := Relocation(str(folder), root)).path(file)) and found.recorded != root:
            return found if found.path(file) != file else Relocation()
    return Relocation()


def _own_file(created: RunCreated) -> tuple[str, str]:
    """The file of its workflow, agent or program, and the lowest folder that may be its project's."""
    target = created.target.needs or created.target
    if target.kind not in ("agent", "program"):
        return target.file, target.root
    given = msgspec.json.decode(created.input)
    given = given["spec"]["job"]["fixed"] if created.target.needs else given
    file = os.path.normpath(os.path.join(created.cwd, given["file"]))
    # An agent from the user's own folder says nothing of which project it works in.
    return (file, created.cwd) if Path(file).is_relative_to(created.cwd) else ("", "")

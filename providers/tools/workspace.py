"""Where tools work, and how their failures become results."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec

from jalon.providers.redaction import Secrets
from jalon.providers.sandbox import Confinement
from jalon.providers.tools.results import ToolResult, present


class Arguments(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A subclass's docstring is the description that the model reads."""


@dataclass(frozen=True)
class Workspace:
    """`hides` is given absolute paths of files and folders, and keeps them from Glob and Grep."""

    directory: Path
    hides: Callable[[Path], bool] = field(default=lambda path: False)
    secrets: Secrets = field(default_factory=Secrets)
    sandbox: Confinement | None = None

    def locate(self, path: str) -> Path:
        """The absolute path that a tool takes `path` to mean, with its links still unresolved."""
        return self.directory.absolute() / os.path.expanduser(path)

    def label(self, path: Path) -> str:
        """The shortest way to name a path to the model."""
        directory = self.directory.absolute()
        return str(path.relative_to(directory) if path.is_relative_to(directory) else path)

    def result(self, text: str) -> ToolResult:
        return present(text, self.secrets)

    def failure(self, cause: Exception | str) -> ToolResult:
        if isinstance(cause, OSError):
            place = f"{cause.filename}: " if cause.filename else ""
            cause = f"{place}{cause.strerror}. Check the path; a relative one starts at {self.directory}."
        return present(str(cause), self.secrets, is_error=True)


class ToolFailure(Exception):
    """Its message is for the model, and says what to try instead."""


# ValueError is a NUL or a lone surrogate in an argument.
FAILURES = (ToolFailure, OSError, ValueError)

_A = TypeVar("_A", bound=Arguments)
_R = TypeVar("_R")


def failures_as_results(tool: Callable[[_A, Workspace], _R]) -> Callable[[_A, Workspace], _R | ToolResult]:
    @functools.wraps(tool)
    def guarded(arguments: _A, workspace: Workspace) -> _R | ToolResult:
        try:
            return tool(arguments, workspace)
        except FAILURES as error:
            return workspace.failure(error)

    return guarded

"""`jalon.program`. The rest of the package is imported only when it is called."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jalon.statemachine.core.frontend import Call

File = str | os.PathLike[str]


def program(
    path: File,
    entry: str | None = None,
    inputs: Mapping[str, object] | None = None,
    *,
    manifest: File | None = None,
    secrets: File | None = None,
    resource_bindings: File | None = None,
    agent_decision_provider: File | None = None,
    model: str | None = None,
    max_agent_steps: int | None = None,
    parallel_limits: Mapping[str, int] | None = None,
    human_decisions: Mapping[str, Literal["approved", "rejected"]] | None = None,
    initiator: str | None = None,
    source_root: File | Sequence[File] | None = None,
) -> Call[Any]:
    """Return a `Call` that runs a `.tb` program. Run it by itself, or await it in a workflow. Its result is JSON data.

    The options have the names of the flags of `jalon run`. Relative paths start from the run's working directory.

    Args:
        path: The program's source file or compiled file.
        entry: The strategy, skill or function to run. The default is the one strategy that nothing uses.
        inputs: Its arguments, by name.
        source_root: A folder of imported modules, or a list of such folders.
    """
    options = {name: value for name, value in locals().items() if name not in ("path", "entry", "inputs")}
    from jalon.statemachine.strategies.launch import LazyCall, read_options

    return LazyCall(os.fspath(path), entry, inputs, read_options(options))

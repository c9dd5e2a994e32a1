"""The Bash tool."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from jalon.providers.processes import Finished, NotStarted, Output, run_process
from jalon.providers.redaction import Secrets
from jalon.providers.tools.results import OUTPUT_CHARS, ToolResult
from jalon.providers.tools.workspace import Arguments, Workspace

DEFAULT_TIMEOUT_MS = 120_000
MAX_TIMEOUT_MS = 600_000
KEPT_BYTES = OUTPUT_CHARS - 500


class Bash(Arguments, frozen=True):
    """Run a bash command in the working directory, with no input or terminal, and get its output and errors.
    Each call is a new shell: cd and variables don't carry over, and a process started with & ends with it.
    For files, prefer Read, Edit, Write, Glob and Grep."""

    command: Annotated[str, Meta(description="The command line.")]
    timeout: Annotated[int, Meta(ge=1, description=f"In milliseconds, {MAX_TIMEOUT_MS} at most.")] = DEFAULT_TIMEOUT_MS
    description: Annotated[str, Meta(description="What it does, in a few words, for whoever approves it.")] = ""
    run_in_background: Annotated[bool, Meta(description="For a server or a long job. Follow it with BashOutput.")] = (
        False
    )


async def bash(arguments: Bash, workspace: Workspace, *, lock_path: Path | None = None) -> ToolResult:
    """Once this returns or is cancelled, the command's processes are gone. See `run_process` for the lock."""
    timeout_ms = min(arguments.timeout, MAX_TIMEOUT_MS)
    try:
        finished = await run_bash(arguments.command, workspace, timeout_ms / 1000, lock_path)
    except NotStarted as error:
        return workspace.failure(error)
    text = output_text(finished.stdout, workspace.secrets).rstrip("\n")
    if finished.timed_out:
        ending = (
            f"[Timed out after {timeout_ms} ms and was killed; it may have done part of its work. "
            f"Check that, then split it or give a longer timeout, {MAX_TIMEOUT_MS} at most.]"
        )
    elif finished.exit_code:
        ending = f"[Exit code {finished.exit_code}.]"
    else:
        return workspace.result(text or "[No output.]")
    return workspace.failure(f"{text}\n{ending}" if text else ending)


async def run_bash(
    command: str, workspace: Workspace, timeout_seconds: float, lock_path: Path | None, output: Output | None = None
) -> Finished:
    argv, sandbox = ["bash", "-c", "--", command], workspace.sandbox
    with sandbox.around(argv, workspace.directory) if sandbox else nullcontext(argv) as confined:
        return await run_process(
            confined,
            cwd=workspace.directory,
            env=workspace.secrets.environment(),
            timeout_seconds=timeout_seconds,
            merge_stderr=True,
            kept_bytes=KEPT_BYTES,
            lock_path=lock_path,
            stdout=output,
        )


def output_text(output: Output, secrets: Secrets) -> str:
    if not output.dropped_bytes:
        return (output.head + output.tail).decode(errors="replace")
    head, tail = secrets.redact_around_gap(output.head.decode(errors="replace"), output.tail.decode(errors="replace"))
    note = f"[Output cut: about {output.dropped_bytes} bytes left out. Filter it, or send it to a file.]"
    return f"{head}\n{note}\n{tail}"

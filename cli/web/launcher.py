"""Whatever runs users' code, as a `jalon` command in another process: the server imports none of it."""

import asyncio
import json
import subprocess
import tempfile
import time
from collections.abc import Sequence
from typing import Final

from jalon.cli.background import own_command
from jalon.statemachine.core.engine.host import POLL_SECONDS
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.engine import Engine

_COMMANDS_AT_ONCE: Final = 4
_PATIENCE_SECONDS: Final = 30
_COMPLAINT_BYTES: Final = 4000


class Launcher:
    def __init__(self, engine: Engine, *, has_worker: bool) -> None:
        self._engine = engine
        self._has_worker = has_worker
        self._turns = asyncio.Semaphore(_COMMANDS_AT_ONCE)

    async def record(self, target: str, flags: Sequence[str], input: bytes | None) -> str:
        """Record a run of a target that the host named, and give its id."""
        arguments = [*flags, *([] if input is None else ["--input=@-"]), "--queue", "--json", "--", target]
        output = await self._command("run", arguments, input or b"", bad_input=InvalidInput)
        if output is None:
            raise Refused(f"Loading {target} takes over {_PATIENCE_SECONDS} s. Its run may yet be recorded.")
        return str(json.loads(output)["id"])

    async def carry_on(self, run_id: str) -> None:
        """See that a run goes on if it is ready, lifting no stop and retrying no failure."""
        for ready in () if self._has_worker else await self._engine.resumable([run_id]):
            try:
                await self._command("resume", [ready, "--lift-nothing", "--detach", "--no-wait"])
            except Refused:
                # Unless another process has just taken it.
                if await self._engine.resumable([run_id]):
                    raise

    async def resume(self, run_id: str, flags: Sequence[str]) -> None:
        await self._command("resume", [run_id, *flags, "--detach", "--no-wait"])

    async def cancel(self, run_id: str, *, clean_up: bool) -> None:
        await self._command("cancel", [run_id, *([] if clean_up else ["--no-clean-up"])])

    async def _command(
        self, verb: str, arguments: Sequence[str], stdin: bytes = b"", bad_input: type[Exception] = Refused
    ) -> bytes | None:
        """Its output, or None if it is still at work. It outlives the server, so it has files, not pipes."""
        async with self._turns:
            with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
                given.write(stdin)
                given.seek(0)
                try:
                    process = subprocess.Popen(
                        own_command(verb, arguments), stdin=given, stdout=out, stderr=err, start_new_session=True
                    )
                except (OSError, ValueError) as error:
                    raise InvalidInput(f"That can't be passed to `jalon {verb}`: {error}.") from None
                give_up_at = time.monotonic() + _PATIENCE_SECONDS
                while process.poll() is None:
                    if time.monotonic() > give_up_at:
                        return None
                    await asyncio.sleep(POLL_SECONDS / 2)
                if process.returncode:
                    err.seek(max(err.seek(0, 2) - _COMPLAINT_BYTES, 0))
                    said = "\n" + err.read().decode(errors="replace")
                    why = said.rpartition("\nerror: ")[2].strip() or f"`jalon {verb}` ended with {process.returncode}."
                    raise (bad_input if process.returncode == 2 else Refused)(why)
                out.seek(0)
                return out.read()

"""Whatever runs users' code, as a `jalon` command in another process: the server imports none of it."""

import asyncio
import json
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from jalon.cli.background import own_command
from jalon.journal.errors import JournalError
from jalon.statemachine.core.engine.host import POLL_SECONDS
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.queries import Browser
from jalon.statemachine.workers.worker import LEFT_AS_IT_IS

_COMMANDS_AT_ONCE: Final = 4
_PATIENCE_SECONDS: Final = 30
_PASS_POLL_SECONDS: Final = 0.5
_COMPLAINT_BYTES: Final = 4000
_PROBLEMS_KEPT: Final = 10_000


class Launcher:
    def __init__(self, engine: Browser, *, has_worker: bool) -> None:
        self._engine = engine
        self.has_worker = has_worker
        self._starting: set[asyncio.Task[None]] = set()
        self._problems: dict[str, str] = {}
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
        if await self._engine.are_left_to_a_pass([run_id]):
            self.carry_on_later([run_id])
            return
        for ready in () if self.has_worker else await self._engine.resumable([run_id]):
            await self._start(ready)

    def carry_on_later(self, run_ids: Sequence[str]) -> None:
        """As `carry_on`, with nobody waiting for it. What goes wrong is kept for `problem_of`."""

        async def start_all() -> None:
            with suppress(JournalError):
                # A pass may have had its last look for answered rows already, and be about to park.
                while await self._engine.are_left_to_a_pass(run_ids):
                    await asyncio.sleep(_PASS_POLL_SECONDS)
                await asyncio.gather(*map(self._start, await self._engine.resumable(run_ids)), return_exceptions=True)

        if run_ids and not self.has_worker:
            self._starting.add(task := asyncio.create_task(start_all()))
            task.add_done_callback(self._starting.discard)

    async def _start(self, run_id: str) -> None:
        self._note(run_id, None)
        try:
            await self._command("resume", [run_id, "--lift-nothing", "--detach", "--no-wait"])
        except (Refused, InvalidInput) as error:
            # Unless another process has just taken it.
            if await self._engine.resumable([run_id]):
                self._note(run_id, str(error))
                raise

    def hear_from_worker(self, run_id: str, news: str) -> None:
        self._note(run_id, news.partition(": ")[2] if news.startswith(LEFT_AS_IT_IS) else None)

    def _note(self, run_id: str, problem: str | None) -> None:
        self._problems.pop(run_id, None)
        if problem:
            self._problems[run_id] = problem
        if len(self._problems) > _PROBLEMS_KEPT:
            del self._problems[next(iter(self._problems))]

    def problem_of(self, *run_ids: str) -> str:
        """Why this server's last try to start one of these runs failed. The journal has no entry for that."""
        return next(filter(None, map(self._problems.get, run_ids)), "")

    async def resume(self, run_id: str, flags: Sequence[str]) -> None:
        await self._command("resume", [run_id, *flags, "--detach", "--no-wait"])

    async def cancel(self, run_id: str, *, clean_up: bool, by: str | None) -> None:
        await self._command("cancel", [run_id, *["--no-clean-up"] * (not clean_up), *[f"--as={by}"] * bool(by)])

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

"""A worker's side of one project's process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import msgspec

from jalon.journal.location import Location
from jalon.statemachine.core.engine.relocation import Relocation
from jalon.statemachine.workers import child
from jalon.statemachine.workers.child import Order, Report

# After this it ends, which frees its memory and lets the project's next run load today's code.
_IDLE_SECONDS: Final = 1.0
_LONGEST_REPORT_BYTES: Final = 1 << 20
# Silence is counted in looks, so that the worker's own suspension isn't taken for it.
_LOOK_SECONDS: Final = 0.5
_SILENT_LOOKS: Final = 6
# In a drain. It can't end by itself while native code holds Python's lock.
_LOOKS_TO_KILL: Final = _SILENT_LOOKS + 20


class Crew:
    """`on_report` gets each run back once: with its report, or with None if the process died under it."""

    def __init__(
        self, journal: Location, folder: str, moved: Relocation, on_report: Callable[[str, Report | None], None]
    ) -> None:
        self.run_ids: set[str] = set()
        self.is_hiring = True
        self.is_for_one_run = self._says_blocked = False
        self._on_report = on_report
        self._orders: asyncio.Queue[Order] = asyncio.Queue()
        self._idle: asyncio.TimerHandle | None = None
        self._process: asyncio.subprocess.Process | None = None
        self._is_draining = False
        # None until its first heartbeat.
        self._silent_looks: int | None = None
        self.task = asyncio.create_task(self._live(journal, folder, moved))

    @property
    def is_blocked(self) -> bool:
        return self._says_blocked or (self._silent_looks or 0) >= _SILENT_LOOKS

    def give(self, order: Order) -> None:
        if self._idle:
            self._idle.cancel()
        assert order.run_id
        self.run_ids.add(order.run_id)
        self.is_for_one_run = order.alone
        self._orders.put_nowait(order)

    def dismiss(self) -> None:
        if self.is_hiring:
            self.is_hiring = False
            self._orders.put_nowait(Order())

    def drain(self) -> None:
        self._is_draining = True
        self._silent_looks = self._silent_looks and min(self._silent_looks, _SILENT_LOOKS)
        self.dismiss()
        if self._process:
            with suppress(ProcessLookupError):
                self._process.send_signal(signal.SIGTERM)

    async def _live(self, journal: Location, folder: str, moved: Relocation) -> None:
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                command = [sys.executable, "-P", "-m", child.__name__, str(journal), str(theirs.fileno()), *moved]
                # In a group of its own, so that Ctrl-C reaches neither it nor its steps' commands.
                self._process = await asyncio.create_subprocess_exec(
                    *command,
                    cwd=folder,
                    env=os.environ | journal.environment,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    process_group=0,
                )
        except (OSError, RuntimeError) as error:
            # If it did start, it ends when it finds this closed.
            ours.close()
            if isinstance(error, OSError) and error.filename == folder:
                self._end(f"Its folder {folder} can't be entered: {error.strerror}. Put it back.")
            else:
                self._end(f"No process can be started for it: {error}. Raise the limit on processes or memory.")
            return
        if self._is_draining:
            self.drain()
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=_LONGEST_REPORT_BYTES)
        sending, hearing = asyncio.create_task(self._send(writer)), asyncio.create_task(self._hear(reader))
        watching = asyncio.create_task(self._watch(self._process))
        try:
            await self._process.wait()
            # Not for ever: a process that a step forked may hold the socket open.
            await asyncio.wait([hearing], timeout=0.1)
        finally:
            for task in (sending, hearing, watching):
                task.cancel()
            writer.close()
        self._end(None)

    async def _watch(self, process: asyncio.subprocess.Process) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if self._silent_looks is not None:
                self._silent_looks += 1
                if self.is_blocked:
                    self.dismiss()
                if self._is_draining and self._silent_looks > _LOOKS_TO_KILL:
                    with suppress(ProcessLookupError):
                        process.kill()

    async def _send(self, writer: asyncio.StreamWriter) -> None:
        while True:
            writer.write(msgspec.json.encode(await self._orders.get()) + b"\n")

    async def _hear(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError):
            while (text := await reader.readline()).endswith(b"\n"):
                if text in (child.HEARTBEAT, child.BLOCKED):
                    self._silent_looks, self._says_blocked = 0, text == child.BLOCKED
                    if self.is_blocked:
                        self.dismiss()
                    continue
                report = msgspec.json.decode(text, type=Report)
                self.run_ids.discard(report.run_id)
                if report.label is None and report.error:
                    # What it imported may be what is wrong, and only a new process sees a fix.
                    self.dismiss()
                elif not self.run_ids:
                    self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.dismiss)
                self._on_report(report.run_id, report)

    def _end(self, error: str | None) -> None:
        self.is_hiring = False
        while self.run_ids:
            run_id = self.run_ids.pop()
            self._on_report(run_id, Report(run_id, error=error) if error else None)

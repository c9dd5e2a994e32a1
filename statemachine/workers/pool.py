"""Runs each project's code in a process of its own, since a process has one working directory and one set of modules.

A worker keeps a `Pool`, and submits runs to it as they become ready. A command that knows all its runs from the start,
such as `resume --all`, calls `map_projects` once. `child.py` is the other end of both.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Final, NamedTuple

import msgspec

from jalon.journal.errors import JalonError
from jalon.journal.format.entries import RunCreated
from jalon.journal.location import Location
from jalon.statemachine.core.engine.relocation import Relocation
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.views.run import Run, history_of
from jalon.statemachine.workers import child
from jalon.statemachine.workers.child import Order, Report

Reply = Callable[[list[Any]], None]

# A process that has had no run for this long ends. That frees its memory, and lets the next run load today's code.
_IDLE_SECONDS: Final = 1.0
# Missed heartbeats are counted in checks, not seconds, so that time in which the worker was suspended doesn't count.
_CHECK_SECONDS: Final = 0.5
_MISSES_TO_BLOCK: Final = 6
# A drain kills a process after this many, because it can't end by itself while native code holds the GIL.
_MISSES_TO_KILL: Final = _MISSES_TO_BLOCK + 20


class Project(NamedTuple):
    """What runs must have in common to share a process."""

    cwd: str
    import_root: str
    relocation: Relocation

    @classmethod
    def of(cls, created: RunCreated, root: Path | None = None) -> "Project":
        """`root` is where the project's code is on this machine, if the run may have been recorded at another path."""
        return cls(created.cwd, created.target.root, _find_relocation(created, str(root)) if root else Relocation())

    @property
    def folder(self) -> str:
        """The working directory on this machine."""
        folder = self.relocation.path(self.cwd)
        # A run that was started from outside its project, on another machine, works in the project's folder here.
        return folder if folder != self.cwd or os.path.isdir(folder) else self.relocation.here or folder


def check_root(root: Path) -> Path:
    if not root.is_dir():
        raise InvalidInput(f"{root} is not a folder. The root is where the project's code is on this machine.")
    return root


def _find_relocation(created: RunCreated, root: str) -> Relocation:
    """Match `root` with the highest folder above the run's file from which the same relative path leads to a file."""
    file, lowest = _source_file(created)
    folders = [Path(lowest), *Path(lowest).parents] if file and lowest else []
    for folder in reversed(folders):
        if os.path.exists((found := Relocation(str(folder), root)).path(file)) and found.recorded != root:
            return found if found.path(file) != file else Relocation()
    return Relocation()


def _source_file(created: RunCreated) -> tuple[str, str]:
    """The file of the run's workflow, agent or program, and the lowest folder that may be its project's."""
    target = created.target.needs or created.target
    if target.kind not in ("agent", "program"):
        return target.file, target.root
    given = msgspec.json.decode(created.input)
    given = given["spec"]["job"]["fixed"] if created.target.needs else given
    file = os.path.normpath(os.path.join(created.cwd, given["file"]))
    # The file of an agent from the user's own folder says nothing about the project that it works in.
    return (file, created.cwd) if Path(file).is_relative_to(created.cwd) else ("", "")


class _Child(NamedTuple):
    """A process that runs `child.py`, and our end of its socket."""

    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def start(cls, journal: Location, arguments: Sequence[str], **options: Any) -> "_Child":
        ours, theirs = socket.socketpair()
        # With -P, a user's own `jalon.py` in the working directory isn't taken for ours.
        command = [sys.executable, "-P", "-m", child.__name__, str(journal), str(theirs.fileno()), *arguments]
        options |= {"env": os.environ | journal.environment, "stdin": subprocess.DEVNULL, "pass_fds": [theirs.fileno()]}
        try:
            with theirs:
                process = await asyncio.create_subprocess_exec(*command, **options)
        except BaseException:
            # If the process did start, it ends when it finds the socket closed.
            ours.close()
            raise
        # A message may hold runs' results, which have no limit.
        return cls(process, *await asyncio.open_unix_connection(sock=ours, limit=sys.maxsize))

    async def receive(self) -> bytes | None:
        """The next message, or None if the process ended before it had sent a whole one."""
        try:
            return (await self.reader.readuntil(b"\n"))[:-1]
        except (OSError, asyncio.IncompleteReadError):
            return None

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            self.process.send_signal(number)


async def group_by_project(
    run_ids: Sequence[str], inspect: Callable[[str], Awaitable[Run[Any]]], root: Path | None = None
) -> tuple[dict[Project, list[str]], dict[str, JalonError]]:
    """Gives the runs of each project, and the error of each run that can't be read."""
    projects, unreadable = defaultdict(list), {}
    for run_id in run_ids:
        try:
            project = Project.of(history_of(await inspect(run_id)).created, root)
            projects[project].append(run_id)
        except JalonError as error:
            unreadable[run_id] = error
    return projects, unreadable


async def map_projects(
    journal: Location,
    projects: dict[Project, list[str]],
    function: Callable[..., object],
    arguments: Sequence[object],
    *,
    on_death: Callable[[str, int], Any],
    forwards_signals: bool = False,
) -> list[Any]:
    """Call `function(db, reply, folder, run_ids, *arguments)` in a new process for each project, all at once.

    The function enters the folder if it needs to, and calls `reply` with a list of reports. They travel as JSON, as the
    arguments do, and are returned in the order of the projects. If a process ends with no reply, `on_death` makes a
    report from each of its runs' ids and its exit status. What the processes print goes to stderr.
    """

    async def collect(each: _Child, project: Project) -> list[Any]:
        with closing(each.writer):
            each.writer.write(json.dumps([project.folder, projects[project], *arguments]).encode() + b"\n")
            try:
                reply, status = await each.receive(), await each.process.wait()
            except asyncio.CancelledError:
                each.send_signal(signal.SIGKILL)
                raise
        return list(json.loads(reply)) if reply else [on_death(run_id, status) for run_id in projects[project]]

    def forward(number: int) -> None:
        for each in children:
            each.send_signal(number)

    # Signals are forwarded only to process groups of their own, or Ctrl-C would arrive from the terminal as well.
    call, group = ["call", f"{function.__module__}:{function.__name__}"], 0 if forwards_signals else None
    children = [await _Child.start(journal, call, stdout=2, process_group=group) for _ in projects]
    for number in (signal.SIGINT, signal.SIGTERM) if forwards_signals else ():
        asyncio.get_running_loop().add_signal_handler(number, forward, number)
    return [report for reports in await asyncio.gather(*map(collect, children, projects)) for report in reports]


class Pool:
    """A worker's processes. A project's runs share one for as long as it is healthy and has work.

    `on_report` is called once for each order: with its report, or with None if its process died first.
    """

    def __init__(self, journal: Location, root: Path | None, on_report: Callable[[str, Report | None], None]) -> None:
        self.journal = journal
        self.on_report = on_report
        self._root = root
        self._processes: list[_ProjectProcess] = []

    @property
    def busy_ids(self) -> set[str]:
        """The runs not to submit again. A blocked process may never claim its runs, so another one may have them."""
        return {id for each in self._processes if each.is_for_one_run or not each.is_blocked for id in each.run_ids}

    @property
    def slots_used(self) -> int:
        """Each run takes a slot, except that the runs of a blocked process take one together."""
        return sum(bool(each.run_ids) if each.is_blocked else len(each.run_ids) for each in self._processes)

    def holds(self, run_id: str) -> bool:
        """Whether any process, blocked or not, has yet to report on this run."""
        return any(run_id in each.run_ids for each in self._processes)

    def submit(self, order: Order, created: RunCreated) -> None:
        """Send a run to its project's process, which is started if there is none that accepts it."""
        project = Project.of(created, self._root)
        shared = (each for each in self._processes if each.project == project and each.accepts_runs)
        if order.alone or not (process := next(shared, None)):
            process = _ProjectProcess(self, project)
            self._processes = [*(each for each in self._processes if not each.task.done()), process]
        process.submit(order)

    async def drain(self) -> None:
        """Let the steps in flight finish, and wait until every process has ended."""
        for each in self._processes:
            each.drain()
        await asyncio.gather(*(each.task for each in self._processes))


class _ProjectProcess:
    """One process of a pool: it sends the orders, receives the reports, and notices missed heartbeats."""

    def __init__(self, pool: Pool, project: Project) -> None:
        self.project = project
        self.run_ids: set[str] = set()
        self.accepts_runs = True
        self.is_for_one_run = self._says_blocked = self._is_draining = False
        self._pool = pool
        self._orders: asyncio.Queue[Order | None] = asyncio.Queue()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._child: _Child | None = None
        # It is None until the first heartbeat.
        self._misses: int | None = None
        self.task = asyncio.create_task(self._run())

    @property
    def is_blocked(self) -> bool:
        return self._says_blocked or (self._misses or 0) >= _MISSES_TO_BLOCK

    def submit(self, order: Order) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self.run_ids.add(order.run_id)
        self.is_for_one_run = order.alone
        self._orders.put_nowait(order)
        if order.alone:
            self.close()

    def close(self) -> None:
        """Accept no more runs. The process ends when it has finished those that it has."""
        if self.accepts_runs:
            self.accepts_runs = False
            self._orders.put_nowait(None)

    def drain(self) -> None:
        self._is_draining = True
        self._misses = self._misses and min(self._misses, _MISSES_TO_BLOCK)
        self.close()
        if self._child:
            self._child.send_signal(signal.SIGTERM)

    async def _run(self) -> None:
        folder, arguments = self.project.folder, ["serve", *self.project.relocation]
        try:
            # It gets a process group of its own, so that Ctrl-C reaches neither it nor its steps' commands.
            started = self._child = await _Child.start(self._pool.journal, arguments, cwd=folder, process_group=0)
        except (OSError, RuntimeError) as error:
            if isinstance(error, OSError) and error.filename == folder:
                self._end(f"Its folder {folder} can't be entered: {error.strerror}. Put it back.")
            else:
                self._end(f"No process can be started for it: {error}. Raise the limit on processes or memory.")
            return
        if self._is_draining:
            self.drain()
        receiving = asyncio.create_task(self._receive_reports(started))
        others = [asyncio.create_task(work(started)) for work in (self._send_orders, self._check_heartbeats)]
        try:
            await started.process.wait()
            # The wait for the last reports is short, because a process that a step forked may keep the socket open.
            await asyncio.wait([receiving], timeout=0.1)
        finally:
            for task in (receiving, *others):
                task.cancel()
            started.writer.close()
        self._end(None)

    async def _check_heartbeats(self, started: _Child) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if self._misses is not None:
                self._misses += 1
                if self.is_blocked:
                    self.close()
                if self._is_draining and self._misses > _MISSES_TO_KILL:
                    started.send_signal(signal.SIGKILL)

    async def _send_orders(self, started: _Child) -> None:
        while True:
            started.writer.write(msgspec.json.encode(await self._orders.get()) + b"\n")

    async def _receive_reports(self, started: _Child) -> None:
        while (message := await started.receive()) is not None:
            if message in (child.HEARTBEAT, child.BLOCKED):
                self._misses, self._says_blocked = 0, message == child.BLOCKED
                if self.is_blocked:
                    self.close()
                continue
            report = msgspec.json.decode(message, type=Report)
            self.run_ids.discard(report.run_id)
            if report.label is None and report.error:
                # The fault may be in a module that the process has imported, and only a new process would see a fix.
                self.close()
            elif not self.run_ids:
                self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.close)
            self._pool.on_report(report.run_id, report)

    def _end(self, error: str | None) -> None:
        """Report the runs that are left: with `error` if the process never started, or else as having died."""
        self.accepts_runs = False
        while self.run_ids:
            run_id = self.run_ids.pop()
            self._pool.on_report(run_id, Report(run_id, error=error) if error else None)

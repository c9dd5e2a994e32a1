"""A worker, a client and a batch with `--out`, on a disk whose power is cut."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from power.disk import NEVER
from support.liveness import is_alive, wait_for
from support.project import JALON, KILLED

ROWS = 12
JOURNAL = "home/journal.db"


class Workload:
    """`batches_done` counts the batches whose command has ended well."""

    def __init__(self, folder, disk):
        self.disk = disk
        self.batches_done = 0
        self._project = Path(shutil.copytree(Path(__file__).with_name("project"), folder / "project"))
        self._log = folder / "log"
        self._processes = []
        for name in ("effects", "acknowledged"):
            (self._project / name).touch()
        for name in ("home", "out"):
            (disk.root / name).mkdir()

    @property
    def effects(self):
        return (self._project / "effects").read_text().splitlines()

    @property
    def acknowledged(self):
        """Each is a kind of change, a run's id, and a token that the change put in the journal."""
        return [line.split() for line in (self._project / "acknowledged").read_text().splitlines()]

    def run_until_cut(self, moments):
        def is_cut():
            ended = [process.args for process in (worker, client) if process.poll() not in (None, KILLED)]
            assert not ended, f"{ended} ended by itself:\n{self._log.read_text()}"
            return not self.disk.has_power

        with self._powered(moments):
            worker, client, batch = self._start(JALON, "worker"), self._start_client(), self._start_batch()
            wait_for(is_cut, 60)
            self.batches_done += batch.poll() == 0

    def finish(self):
        with self._powered(NEVER):
            worker, client, batch = self._start(JALON, "worker"), self._start_client("--finish"), self._start_batch()
            assert client.wait(60) == 0, self._log.read_text()
            # The worker may have had the batch's pass.
            assert batch.wait(60) == 0 or self._start_batch().wait(60) == 0, self._log.read_text()
            worker.terminate()
            assert worker.wait(60) == 0, self._log.read_text()
            self.batches_done += 1

    @contextmanager
    def _powered(self, moments):
        self.disk.power_on(moments)
        try:
            yield
        finally:
            wait_for(lambda: not self._kill_all())
            while self._processes:
                self._processes.pop().wait()

    def _kill_all(self):
        """Whether any was left. Each command leads a session, which its own children are in."""
        sessions, is_any_left = {process.pid for process in self._processes}, False
        for pid in [int(name) for name in os.listdir("/proc") if name.isdecimal()]:
            with suppress(ProcessLookupError):
                if os.getsid(pid) in sessions and is_alive(pid):
                    os.kill(pid, signal.SIGKILL)
                    is_any_left = True
        return is_any_left

    def _start_client(self, *arguments):
        return self._start(sys.executable, "client.py", *arguments)

    def _start_batch(self):
        name = f"batch{self.batches_done}"
        (self._project / f"{name}.csv").write_text("name\n" + "".join(f"{name}-{row}\n" for row in range(ROWS)))
        options = ["--key", "name", "--concurrency", "3", "--out", self.disk.root / "out" / f"{name}.csv"]
        return self._start(JALON, "batch", "flow.py:row", f"{name}.csv", *options)

    def _start(self, *command):
        environment = os.environ | self.disk.environment | {"JALON_HOME": str(self.disk.root / "home")}
        with self._log.open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, cwd=self._project, env=environment, start_new_session=True, **streams)
        self._processes.append(process)
        return process

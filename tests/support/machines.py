"""Workers that can't tell that they share a machine: each has a home of its own, so only leases say who lives."""

import itertools
import os
import signal
from contextlib import suppress
from pathlib import Path

from support.liveness import wait_for

_HOMES = itertools.count()


class Machine:
    def __init__(self, project, *arguments, lease=1):
        self.project = project
        self.name = f"machine-{next(_HOMES)}"
        self.log = project.folder / f"{self.name}.log"
        env = {"JALON_HOME": str(project.folder / self.name), "JALON_LEASE_SECONDS": str(lease), "MACHINE": self.name}
        with self.log.open("w") as log:
            self.process = project.spawn("worker", *arguments, env=env, cwd="/", stdout=log, stderr=log)
        self._frozen = []

    def wait_until_up(self):
        wait_for(lambda: "Working" in self.log.read_text())
        return self

    def freeze(self):
        """The worker, and its projects' processes."""
        self.process.send_signal(signal.SIGSTOP)
        self._frozen = [self.process.pid]
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                if int(stat.read_text().rpartition(") ")[2].split()[1]) == self.process.pid:
                    os.kill(int(stat.parent.name), signal.SIGSTOP)
                    self._frozen.append(int(stat.parent.name))

    def thaw(self):
        while self._frozen:
            with suppress(ProcessLookupError):
                os.kill(self._frozen.pop(), signal.SIGCONT)

    def kill(self):
        self.thaw()
        self.process.kill()
        self.process.wait()

    def drain(self):
        self.process.terminate()
        assert self.process.wait(60) == 0 and "Traceback" not in self.log.read_text(), self.log.read_text()

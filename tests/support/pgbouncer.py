"""A real PgBouncer on loopback, in front of the tests' server."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from support.liveness import free_port, wait_for
from support.postgres import PASSWORD, at_port, hand_over, not_root

PROGRAM = shutil.which("pgbouncer", path=os.environ.get("PATH", "") + os.pathsep + "/usr/sbin")
NOT_INSTALLED = "PgBouncer is not installed (on Debian: apt-get install pgbouncer)"


class PgBouncer:
    def __init__(self, server, url, **settings):
        self._server_port, self.port = server.port, free_port()
        self._settings = settings
        self.url = at_port(url, self.port)

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="jalon-pgbouncer-"))
        self._start()
        return self

    def __exit__(self, *_):
        self._stop()
        shutil.rmtree(self._folder)

    def restart(self, **settings):
        self._stop()
        self._settings |= settings
        self._start()

    def _start(self):
        place = {"listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": ""}
        settings = place | {"auth_type": "md5", "auth_file": "users"} | self._settings
        lines = ["[databases]", f"* = host=127.0.0.1 port={self._server_port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self._folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        (self._folder / "users").write_text(f'"jalon" "{PASSWORD}"\n')
        hand_over(self._folder)
        self._process = subprocess.Popen([PROGRAM, "-q", "pgbouncer.ini"], cwd=self._folder, **not_root())
        wait_for(self._is_listening)

    def _is_listening(self):
        assert self._process.poll() is None, "PgBouncer has ended"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0

    def _stop(self):
        self._process.kill()
        self._process.wait()

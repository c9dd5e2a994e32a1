"""A PostgreSQL server of the tests' own, on loopback, and a relay that can cut a connection at a commit."""

import itertools
import os
import pwd
import re
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from support.liveness import free_port

PASSWORD = "s3cr3t-Pa55"
NOT_INSTALLED = "PostgreSQL's server is not installed (on Debian: apt-get install postgresql)"


def programs():
    """The folder with `initdb` and `pg_ctl`, if there is one."""
    folders = [Path(found).resolve().parent for found in [shutil.which("initdb")] if found]
    folders += sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return next((folder for folder in folders if (folder / "initdb").exists()), None)


def not_root():
    """Options for a server's process, since neither PostgreSQL nor PgBouncer will run as root."""
    if os.getuid():
        return {}
    user = pwd.getpwnam("postgres")
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


def hand_over(folder):
    if who := not_root():
        for path in (folder, *folder.iterdir()):
            os.chown(path, who["user"], who["group"])


def at_port(url, port):
    return re.sub(r":\d+/", f":{port}/", url)


def query(url, sql, values=None):
    import psycopg

    with psycopg.connect(url, autocommit=True, options="-c search_path=jalon") as connection:
        cursor = connection.execute(sql, values)
        return cursor.fetchall() if cursor.description else None


class Server:
    """With `fsync=False` it still loses nothing when it is killed, only when the machine is."""

    def __init__(self, *, fsync=False, parent=None, standby_of=None, connections=200):
        self._primary = standby_of
        self.port = free_port()
        self._folder = Path(tempfile.mkdtemp(prefix="jalon-postgres-", dir=parent))
        self._names = itertools.count()
        self._settings = f"-p {self.port} -h 127.0.0.1 -k '' -N {connections} -c fsync={fsync}"

    def __enter__(self):
        (self._folder / "password").write_text(PASSWORD)
        hand_over(self._folder)
        if self._primary:
            self._run("pg_basebackup", "-d", self._primary.url(), "--no-sync", "--checkpoint=fast", "-R")
        else:
            self._run(
                "initdb", "--no-sync", "-E", "UTF8", "--locale=C", "-U", "jalon", "-A", "md5", "--pwfile=password"
            )
        self.start()
        return self

    def __exit__(self, *_):
        with suppress(subprocess.CalledProcessError):
            self.crash()
        shutil.rmtree(self._folder)

    def _run(self, program, *arguments):
        command = [programs() / program, "-D", "data", *arguments]
        subprocess.run(command, cwd=self._folder, check=True, stdout=subprocess.DEVNULL, timeout=90, **not_root())

    def start(self):
        self._run("pg_ctl", "start", "-l", "log", "-o", self._settings)

    def crash(self):
        self._run("pg_ctl", "stop", "-m", "immediate")

    def restart(self):
        self.crash()
        self.start()

    @property
    def pid(self):
        return int((self._folder / "data/postmaster.pid").read_text().split()[0])

    def promote(self):
        self._run("pg_ctl", "promote")

    def url(self, database="postgres"):
        return f"postgresql://jalon:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        query(self.url(), f"CREATE DATABASE {(name := f'test_{next(self._names)}')} {options}")
        return self.url(name)

    def drop_database(self, url):
        query(self.url(), f"DROP DATABASE IF EXISTS {url.rpartition('/')[2]} WITH (FORCE)")


class Relay:
    """Passes connections on to the server. `fate()` says of each write's COMMIT whether to cut "before" or "after"."""

    def __init__(self, server, url, fate):
        self._port, self._fate = server.port, fate
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{server.port}/", f":{self._listener.getsockname()[1]}/")

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _cut(self._listener)

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                for end in ends:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for source, sink in (ends, ends[::-1]):
                    threading.Thread(target=self._pump, args=(source, sink), daemon=True).start()

    def _pump(self, source, sink):
        is_writer = False
        with suppress(OSError):
            while data := source.recv(65536):
                is_writer |= b"INSERT INTO commits" in data
                fate = self._fate() if is_writer and data.startswith(b"Q") and data.endswith(b"COMMIT\0") else None
                if fate:
                    # The client hears nothing more, even if the server is yet to get its COMMIT.
                    _cut(source)
                    if fate == "after":
                        threading.Timer(0.01, sink.sendall, [data]).start()
                        return
                    break
                sink.sendall(data)
        _cut(source, sink)


def _cut(*ends):
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()

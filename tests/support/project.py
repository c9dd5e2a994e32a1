"""A user's folder, driven through the real command line."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

from support.liveness import wait_for
from support.postgres import query

KILLED = -9
JALON = str(Path(sys.executable).with_name("jalon"))
HEADER = "import asyncio, dataclasses, os, random, time\nimport jalon\nimport probe\n"


class Project:
    def __init__(self, folder, url=None, forker=None):
        folder.mkdir()
        self.folder = folder
        self.db = url or folder / "journal.db"
        self.processes = []
        self._forker = forker
        shutil.copy(Path(__file__).with_name("probe.py"), folder)
        self.touch("effects")

    def write(self, source, name="flow.py"):
        (self.folder / name).write_text(HEADER + textwrap.dedent(source))

    def edit(self, old, new, name="flow.py"):
        file = self.folder / name
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def touch(self, name):
        (self.folder / name).touch()

    @property
    def effects(self):
        return (self.folder / "effects").read_text().splitlines()

    def query(self, sql):
        if isinstance(self.db, str):
            return query(self.db, sql)
        with closing(sqlite3.connect(self.db, isolation_level=None)) as connection:
            return connection.execute(sql).fetchall()

    def count(self, rows):
        return self.query(f"SELECT count(*) FROM {rows}")[0][0]

    def wait_for_effect(self, effect):
        wait_for(lambda: effect in self.effects)

    def spawn(self, *arguments, program=(JALON,), cwd=None, env=None, fresh=False, **options):
        """`fresh` asks for a new interpreter even where a fork would do."""
        command = [*program, *map(str, arguments)]
        script = command[1:] if program == (sys.executable,) else command
        place = {"cwd": cwd or self.folder, "env": os.environ | {"JALON_DB": str(self.db)} | (env or {})}
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        may_fork = self._forker and not fresh and (script[0] == JALON or script[0].endswith(".py"))
        if may_fork and self._forker.can_start(place["env"], options):
            process = self._forker.start(script, **place, **options)
        else:
            process = subprocess.Popen(command, **place, **options, text=True)
        self.processes.append(process)
        return process

    def finish(self, process, code=0):
        out, err = process.communicate(timeout=90)
        assert code is None or process.returncode == code, f"exit {process.returncode}\n{out}\n{err}"
        assert "Traceback" not in (err or ""), err
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def jalon(self, *arguments, code=0, **options):
        return self.finish(self.spawn(*arguments, **options), code)

    def python(self, *arguments, code=0, fresh=True, **options):
        """A user's script starts with nothing loaded, so that Jalon's late imports are really made."""
        return self.jalon(*arguments, code=code, program=(sys.executable,), fresh=fresh, **options)

    def json(self, *arguments, code=0, **options):
        return json.loads(self.jalon(*arguments, "--json", code=code, **options).stdout)

    def run(self, *arguments, code=0, **options):
        """Run `main` as the run called "run", until it ends or parks."""
        return self._report("run", "flow.py:main", "--id", "run", *arguments, code=code, **options)

    def resume(self, *arguments, code=0, **options):
        return self._report("resume", "run", *arguments, code=code, **options)

    def _report(self, *arguments, code, **options):
        output = self.jalon(*arguments, "--no-wait", "--json", code=code, **options).stdout
        return json.loads(output) if output else None

    def start(self, *arguments, **options):
        """Leave `main` running in the foreground of another process."""
        return self.spawn("run", "flow.py:main", "--id", "run", "--json", "-q", *arguments, **options)

    def end_processes(self):
        for process in self.processes:
            if process.returncode is None:
                process.kill()
                process.communicate()

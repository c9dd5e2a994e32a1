"""Write `vN/journal.sql` for today's format, from the workflows in `vN/flow.py`.

Run it only until that format is released: afterwards the file stands for journals that users have.
"""

import asyncio
import os
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

import jalon
from jalon.journal.chain import KEY_VARIABLE
from jalon.journal.entries import Target
from jalon.journal.schema import FORMAT_VERSION
from jalon.statemachine.core.targets import import_plug_in
from jalon.testing import Engine

FOLDER = Path(__file__).parent / f"v{FORMAT_VERSION}"
# A bare file name, looked for in the working directory, holds for any checkout.
FILE = "flow.py"


class Crash(BaseException):
    """Ends the engine's hold on a run with nothing more recorded."""


async def record_runs(db, flow):
    trouble = {"doubt": jalon.OutcomeUnknown("no reply"), "failed": ValueError("declined"), "retry": OSError("busy")}
    resources = {"effects": [], "trouble": trouble | {"interrupted": Crash(), "interrupted-key": Crash()}}
    calls = {
        "done": flow.buy("done"),
        "failed": flow.buy("failed"),
        "doubt": flow.buy("doubt"),
        "approval": flow.approval("approval"),
        "answered": flow.approval("answered"),
        "stopped": flow.approval("stopped"),
        "cancelled": flow.approval("cancelled"),
        "question": flow.question(),
        "signal": flow.signal(),
        "timer": flow.timer(),
        "retry": flow.delivery("retry"),
        "groups": flow.groups(),
        "machine": flow.rounds([]),
        "pending": flow.buy("pending"),
        "interrupted": flow.buy("interrupted"),
        "interrupted-key": flow.delivery("interrupted-key"),
    }
    async with Engine(db, resources=resources) as engine:
        for id, call in calls.items():
            call.target, call.cwd = Target("python", call.name, FILE, "flow", "."), "."
            with suppress(Crash):
                await (engine.start if id == "pending" else engine.run)(call, id=id)
        await engine.approve("answered", "r1", comment="fine")
        await engine.stop("stopped")
        await engine.cancel("cancelled")
        await engine.signal("signal", "early", 3)
        await engine.signal("signal", "first", 1)
        await engine.resume("signal")
        first, second, _ = (request.id for request in await engine.requests("groups"))
        await engine.approve("groups", first)
        await engine.approve("groups", second, deny=True)
        await engine.resume("groups")
        for _ in range(flow.ROUNDS - 1):
            await engine.approve("machine", (await engine.requests("machine"))[0].id)
            await engine.resume("machine")


def dump(db):
    """As SQL, an entry to a line, so that a change of format shows in a diff."""
    with closing(sqlite3.connect(db)) as connection:
        # Each store names itself at random, and only a crash leaves its name behind.
        connection.execute("UPDATE runs SET owner = 'gone' WHERE owner IS NOT NULL")
        connection.execute("UPDATE _sqlite_migrations SET applied_at = '2030-01-01 00:00:00+00:00'")
        names = ("application_id", "user_version")
        pragmas = [f"PRAGMA {name} = {connection.execute(f'PRAGMA {name}').fetchone()[0]};" for name in names]
        return "\n".join([*pragmas, "PRAGMA journal_mode = WAL;", *connection.iterdump(), ""])


def make():
    """The journal's text, with nothing in it of this machine, its user or the hour."""
    flow = import_plug_in(str(FOLDER / FILE))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, {KEY_VARIABLE: ""}),
        mock.patch("pwd.getpwuid", return_value=mock.Mock(pw_name="operator")),
        mock.patch("os.getpid", return_value=1),
        mock.patch("jalon.statemachine.core.failures.user_frames", return_value=(f"{FILE}:1 in step\nraise",)),
        mock.patch("jalon.statemachine.core.targets.loaded", lambda target: getattr(flow, target.name)),
    ):
        asyncio.run(record_runs(Path(folder) / "journal.db", flow))
        return dump(Path(folder) / "journal.db")


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    (FOLDER / "journal.sql").write_text(make())

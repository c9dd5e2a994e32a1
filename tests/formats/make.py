"""Write `vN/journal.sql` for today's format, from the workflows in that folder and the earlier ones.

Formats 1 and 2 are released, and their files stand for journals that users have. Those files are only added to: none
is changed or written again, whatever today's code would write. So this writes only a file that is not there yet.
"""

import asyncio
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import chdir, closing, contextmanager, suppress
from pathlib import Path
from unittest import mock

import msgspec

import jalon
from jalon.journal.format.chain import KEY_VARIABLE
from jalon.journal.format.entries import FORMAT_VERSION, Target
from jalon.statemachine.agents.setup import Setup, read_setup
from jalon.statemachine.core.engine.loading import import_plug_in
from jalon.statemachine.core.errors import SimulatedCrash as Crash
from jalon.testing import Engine

HERE = Path(__file__).absolute().parent
# A bare file name, looked for in the working directory, holds for any checkout.
FILE = "flow.py"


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
        await record_agents(engine)
        call = flow.buy("scheduled")
        call.target, call.cwd = Target("python", call.name, FILE, "flow", "."), "."
        await engine.schedules.add("nightly", call, "30 2 * * *", tz="Europe/Paris", max_runs_per_day=1)
        await engine.resume((await engine.schedules.show("nightly"))["id"])
        # An edit that no worker has read.
        await engine.schedules.pause("nightly")


async def record_served_runs(db, service):
    resources = {"effects": [], "trouble": {"interrupted": Crash()}}
    async with Engine(db, resources=resources, serve=[service]) as engine:
        for id in ("served-waiting", "served-resumed"):
            await engine.start("order", {"amount": "5"}, id=id, tags={"customer": "c1"})
            await engine.resume(id)
            await engine.signal(id, "paid", 1, key="event-1")
        for id in ("served-spent", "served-at-a-step", "served-at-the-start"):
            await engine.run(service.settle("a", id), id=id, priority=1, limits=jalon.Limits(max_cost=0.5))
        for text in ("first", "last"):
            await engine.start(service.settle("b", text), id="served-debounced", debounce=("key", "1d"))
        with suppress(Crash):
            await engine.run(service.video(), id="served-saved")
    async with Engine(db) as outsider:
        await outsider.stop("served-resumed")
        await outsider.resume("served-resumed")
        await outsider.start("order", {"amount": 5}, id="served-pending")


async def record_agents(engine):
    """One has passed its gate and waits in a sub-agent. The other's goal is blocked in its second round."""
    for id, name, task, autonomy in (("agent", "Main", "Ship.", "supervised"), ("goal", "fixer", "/goal Fix.", None)):
        call = jalon.agent(f".jalon/agents/{name}.md", autonomy=autonomy)(task)
        call.cwd = "."
        await engine.run(call, id=id)
    await engine.approve("agent", "r1")
    await engine.tell("agent", "Be brief.")
    await engine.resume("agent")


async def relative_setup(file: str, model: str | None = None, skill: str | None = None, read=read_setup.fn) -> Setup:
    """With its paths from the working directory, so that the runs go on in any copy of the folder."""
    here, text = os.getcwd(), msgspec.json.encode(await read(file, model, skill)).decode()
    return msgspec.json.decode(text.replace(f"{here}/", "").replace(here, "."), type=Setup)


def copy_project(name, folder):
    """A fixture such as `v2_values` has the files of `v1_values` too."""
    version, mark, kind = name.removeprefix("v").partition("_")
    ignored = shutil.ignore_patterns("*.sql", "__pycache__")
    for each in range(1, int(version) + 1):
        if (files := HERE / f"v{each}{mark}{kind}").exists():
            shutil.copytree(files, folder, ignore=ignored, dirs_exist_ok=True)


def dump(db):
    """As SQL, an entry to a line, so that a change of format shows in a diff."""
    with closing(sqlite3.connect(db)) as connection:
        # Each store names itself at random, and only a crash leaves its name behind.
        connection.execute("UPDATE runs SET owner = 'gone' WHERE owner IS NOT NULL")
        connection.execute("UPDATE limiters SET declared_at = 0")
        names = ("application_id", "user_version")
        pragmas = [f"PRAGMA {name} = {connection.execute(f'PRAGMA {name}').fetchone()[0]};" for name in names]
        return "\n".join([*pragmas, "PRAGMA journal_mode = WAL;", *connection.iterdump(), ""])


@contextmanager
def anonymous_copy_of(*names):
    """Work in a copy of these fixtures' projects, where a journal gets nothing of this machine or its user."""
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        mock.patch.dict(os.environ, {KEY_VARIABLE: "", "JALON_HOME": "home"}),
        mock.patch.object(read_setup, "fn", relative_setup),
        mock.patch("jalon.common.accounts._name_of", return_value="operator"),
        mock.patch("os.getpid", return_value=1),
        mock.patch("jalon.statemachine.core.failures.user_frames", return_value=(f"{FILE}:1 in step\nraise",)),
    ):
        for name in names:
            copy_project(name, Path(folder))
        yield


def make(name):
    flow, service = (import_plug_in(str(HERE / file)) for file in (f"v1/{FILE}", "v2/service.py"))
    with (
        anonymous_copy_of(name),
        mock.patch("jalon.statemachine.core.engine.loading.loaded", lambda target: getattr(flow, target.name, None)),
    ):
        asyncio.run(record_runs("journal.db", flow))
        asyncio.run(record_served_runs("journal.db", service))
        add_file(f"{name}/journal.sql", dump("journal.db"))


def add_file(name, text):
    """Raises FileExistsError rather than replace one."""
    (HERE / name).parent.mkdir(exist_ok=True)
    with open(HERE / name, "x", encoding="utf-8") as file:
        file.write(text)


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    make(f"v{FORMAT_VERSION}")

"""Write `v1_front_ends/`'s journal and effects. They stand for what users have, so only the first release may run it.

Its imports are that release's, and stay as they are when modules move. With that release installed in RELEASE:
PYTHONPATH=RELEASE/tests RELEASE/.venv/bin/python tests/formats/make_front_ends.py

`make_version_2.py` records the same runs in format 2, whose files are only added to.
"""

import asyncio
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from formats.make import FILE, dump, relative_setup

import jalon
from jalon.statemachine.agents.setup import read_setup
from jalon.testing import Engine

FOLDER = Path(__file__).absolute().parent / "v1_front_ends"
DB = "journal.db"


def agent(name):
    return jalon.agent(f".jalon/agents/{name}.md")


def program(entry, **inputs):
    return jalon.program("shop.tb", entry, inputs, manifest="manifest.json")


def relative(path):
    return "." if path == os.getcwd() else path.removeprefix(f"{os.getcwd()}/")


async def record_schedules(engine, flow):
    """Each has fired once."""
    calls = {
        "shell": engine.schedules.shell("echo shell-schedule ran | tee -a effects"),
        "agent": agent("watcher")("Look."),
        "program": program("Count", line="program-schedule counted"),
        "workflow": flow.report("reported"),
    }
    for kind, call in calls.items():
        await engine.schedules.add(f"{kind}-schedule", call, "0 1 * * *")
    await engine.advance("2h")


async def record_summed(engine, flow):
    """The machine begins last, so that its summary finds all the other branches waiting."""
    await engine.run(flow.summed(), id="summed")
    await engine.signal("summed", "unread", 3)
    await engine.signal("summed", "first", 1)
    await engine.resume("summed")
    [question] = (request for request in await engine.requests("summed") if request.kind == "question")
    await engine.reply("summed", question.id, "blue")
    await engine.resume("summed")
    await engine.signal("summed", "begin")
    await engine.resume("summed")


async def record_parked_batches(engine):
    """In each, one row is done and two wait."""
    for name, target, task in (("orders", program("Order"), None), ("topics", agent("writer")(), "Write of {topic}.")):
        parked = await engine.batch(target, f"{name}.csv", name=name, task=task, concurrency=1, out=f"{name}.out.csv")
        first = (await engine.requests(parked.id))[0]
        await engine.approve(first.run, first.id)
        await engine.resume(parked.id)


async def record_drained_batch(engine, flow):
    """Its process is told to leave during the third row, so two rows have no run yet."""

    def note(effect, write=flow.note):
        write(effect)
        if effect == "refunds pay c":
            engine.drain()

    with mock.patch.object(flow, "note", note):
        await engine.batch(
            flow.refund, "refunds.csv", name="refunds", key="order", concurrency=1, out="refunds.out.csv"
        )


async def record_runs(flow):
    async with Engine(DB) as engine:
        await record_schedules(engine, flow)
        await engine.run(program("Order", item="program pen"), id="program")
        await engine.run(agent("fixer")("/goal Fix."), id="goal")
        await engine.run(agent("Main")("Ship."), id="delegating")
        await record_summed(engine, flow)
        await record_parked_batches(engine)
        await record_drained_batch(engine, flow)


def make():
    from jalon.journal.chain import KEY_VARIABLE
    from jalon.journal.entries import Target
    from jalon.statemachine.core.targets import import_plug_in

    def target_of(workflow):
        return Target("python", workflow.name, FILE, "flow", ".")

    flow = import_plug_in(str(FOLDER / FILE))
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        mock.patch.dict(os.environ, {KEY_VARIABLE: "", "JALON_HOME": "home"}),
        mock.patch("jalon.statemachine.core.answers._name_of", return_value="operator"),
        # A command's supervisor needs the true process id.
        mock.patch("jalon.providers.processes.os", SimpleNamespace(**vars(os))),
        mock.patch("os.getpid", return_value=1),
        mock.patch("jalon.statemachine.core.failures.user_frames", return_value=(f"{FILE}:1 in step\nraise",)),
        # These leave each path relative to the working directory, so that the runs go on in any copy of the folder.
        mock.patch.object(read_setup, "fn", relative_setup),
        mock.patch("jalon.statemachine.engine._path", Path),
        mock.patch("jalon.statemachine.core.relocation.Relocation.path", lambda _, path: relative(path)),
        mock.patch("jalon.statemachine.core.creation.target_of", target_of),
        mock.patch("jalon.statemachine.core.targets.target_of", target_of),
        mock.patch("jalon.statemachine.core.targets.loaded", lambda it: getattr(flow, it.name) if it.file else None),
    ):
        shutil.copytree(FOLDER, folder, ignore=shutil.ignore_patterns("journal.sql", "effects"), dirs_exist_ok=True)
        asyncio.run(record_runs(flow))
        (FOLDER / "journal.sql").write_text(dump(DB))
        shutil.copy("effects", FOLDER)


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    make()

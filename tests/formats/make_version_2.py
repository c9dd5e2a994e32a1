"""Write one of format 2's fixtures, other than the `v2` of `make.py`.

They stand for journals that users have, so format 2's files are only added to: none is changed or written again,
whatever today's code would write. For another kind of run, add a fixture, and its line in `released.sha256`.

PYTHONPATH=tests .venv/bin/python tests/formats/make_version_2.py NAME
"""

import asyncio
import importlib
import json
import logging
import os
import re
import subprocess
import sys
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from threading import Thread
from types import SimpleNamespace
from unittest import mock
from uuid import uuid4

from formats import make_agents, make_front_ends, make_values
from formats.make import add_file, anonymous_copy_of, dump
from formats.restoring import AUDIT_KEY, TOKEN
from msgspec.structs import replace
from support import postgres
from support.frameworks import FRAMEWORKS
from support.model_server import ModelServer

import jalon
from jalon.common.times import to_datetime
from jalon.journal.format.chain import KEY_VARIABLE
from jalon.journal.format.entries import FORMAT_VERSION
from jalon.statemachine.browsing import answers
from jalon.statemachine.core import runs
from jalon.statemachine.core.engine import loading, relocation
from jalon.statemachine.core.errors import SimulatedCrash as Crash
from jalon.statemachine.engine_access import tokens_of
from jalon.statemachine.testing.clock import START, ManualClock
from jalon.testing import Engine

DB = "journal.db"


def crash():
    raise Crash


async def record_embeds(engine, flow):
    for id in ("embedded", "cut-short"):
        await engine.run(flow.embedded(id), id=id)
    await engine.start(flow.summed(), id="summed")
    # It comes before the wait that would refuse it, and so is discarded.
    await engine.signal("summed", "add", "no number")
    await engine.advance("1m")
    with mock.patch.multiple("jalon.statemachine.core.operations.checkpoints", _SUM_AFTER_BYTES=0, _SUM_AFTER_RATIO=0):
        await engine.signal("summed", "add", 1)
        await engine.resume("summed")


async def record_values(engine, flow):
    await engine.run(flow.noted(Decimal("0.10")), id="noted")
    await engine.signal("noted", "sent", flow.Parcel({1: b"a"}))
    await engine.resume("noted")
    await engine.reply("noted", "r1", flow.Parcel({2}))
    await engine.resume("noted")


async def record_front_ends(engine, flow):
    flow.TROUBLE["failed paid"] = lambda: 1 / 0
    await engine.batch(flow.row, "rows.csv", name="rows", key="name", concurrency=1, out="out.csv")

    await engine.run(make_front_ends.agent("writer")("Write."), id="other-model")
    await engine.change_model("other-model", "scripted:other.json", {"temperature": 0})

    manifest = Path("manifest.json")
    granting = manifest.read_text()
    manifest.write_text(granting.replace('["filesystem_write"]', "[]"))
    await engine.run(make_front_ends.program("Order", item="refused"), id="refused", limits=jalon.Limits(max_steps=100))
    manifest.write_text(granting)
    await engine.resume("refused")


async def record_audits(engine, flow):
    """A fork, a keyed run, and a pruned run of each kind of chain."""
    await engine.run(flow.sale("fork"), id="original")
    at = len(await engine.checkpoints("original", all=True))
    await engine.approve("original", "r1")
    await engine.resume("original")
    await engine.fork("original", at=at, fork_id="fork")
    await engine.run(flow.row("pruned", 1), id="pruned")
    await engine.prune(ids=["pruned"])
    with mock.patch.dict(os.environ, {KEY_VARIABLE: AUDIT_KEY}):
        await engine.run(flow.sale("keyed"), id="keyed")
        await engine.run(flow.row("pruned-keyed", 1), id="pruned-keyed")
        await engine.prune(ids=["pruned-keyed"])


async def record_signed(engine, flow):
    with mock.patch("secrets.token_urlsafe", return_value=TOKEN.removeprefix("jalon_")):
        await tokens_of(engine).add("Ada", ["finance"], is_read_only=False)
    await engine.run(flow.signed(), id="signed", initiator="Cy")
    answer, host = answers.Answer("approved", None, None, answers.Signer("Ada", ["finance"], True)), engine._host
    await host.transact(lambda store: answers.give(store, host.now(), answers.Address("signed", "r1", None), answer))
    await engine.resume("signed")


async def record_queue(engine, flow):
    """The first has handed its permit to the second, which is woken and has not gone on. The third waits."""
    for id in ("first", "second", "third"):
        await engine.run(flow.queued(id), id=id)
    await engine.approve("first", "r1")
    await jalon.Engine.resume(engine, "first")


async def record_crashes(db, engine, flow):
    async def send():
        async with Engine(db) as outsider:
            await outsider.approve("inbox", "r1", comment="unread")
            await outsider.signal("inbox", "number", 7, key="event-1")

    def send_and_crash():
        # The owner's loop is held up, so it can't read them.
        (thread := Thread(target=asyncio.run, args=[send()])).start()
        thread.join()
        crash()

    flow.TROUBLE.update(dict.fromkeys(("voided tried", "lapsed tried", "cut-short paid"), crash))
    flow.TROUBLE["inbox spoke"] = send_and_crash
    for id in ("voided", "lapsed"):
        with suppress(Crash):
            await engine.run(flow.transfer(id), id=id)
    await engine.resume("voided")
    silent = "UPDATE runs SET owner = 'owner-1-0@elsewhere' WHERE id = 'lapsed'"
    await engine._host.transact(lambda store: store.db.execute(silent).rowcount)
    with mock.patch.object(type(engine._host.journal._store.db), "may_still_run", return_value=True):
        await engine.resume("lapsed")
    await engine.approve("cut-short", (await engine.requests("cut-short"))[0].id)
    with suppress(Crash):
        await engine.resume("cut-short")
    with suppress(Crash):
        await engine.run(flow.inbox(), id="inbox")


async def record_notices(db, flow):
    """One request was announced. One end is still listed, as after a kill."""
    Path("home").mkdir(exist_ok=True)
    Path("home/settings.json").write_text(json.dumps({"onRequest": "true", "onEnd": "true"}))
    with mock.patch("jalon.journal.queries.endings.remove"):
        async with jalon.Engine(db, clock=ManualClock()) as engine:
            await engine.run(flow.sale("announced"), id="announced")
            await engine.run(flow.row("unannounced", 1), id="unannounced")
    Path("home/settings.json").unlink()


async def record_features(db):
    flow = importlib.import_module("features")
    Path("effects").write_text("")
    await record_notices(db, flow)
    async with Engine(db, serve=[flow]) as engine:
        for record in (record_embeds, record_values, record_front_ends, record_audits, record_signed, record_queue):
            await record(engine, flow)
        await record_crashes(db, engine, flow)


async def record_frameworks():
    helpers = importlib.import_module("helpers")
    with ModelServer(helpers.answer) as model:
        helper = helpers.workflow_of(model.url, [])
        async with Engine(DB, serve=[helper]) as engine:
            for name in FRAMEWORKS:
                await engine.run(helper(name), id=name)


def agents():
    Path("free.txt").unlink()
    # A write is made only to the very path that was planned.
    with mock.patch("jalon.statemachine.agents.planning.local_path", os.path.abspath):
        asyncio.run(make_agents.record_runs())
    return {"journal.sql": dump(DB), "free.txt": Path("free.txt").read_text()}


def front_ends():
    Path("effects").write_text("")
    asyncio.run(make_front_ends.record_runs(importlib.import_module("flow")))
    return {"journal.sql": dump(DB), "effects": Path("effects").read_text()}


def values():
    flow = importlib.import_module("flow")
    # Format 2 starts no step whose annotation it can't store.
    jalon.register_type(flow.Client, encode=str, decode=str)
    ids = asyncio.run(make_values.record_runs(flow))
    return {"journal.sql": dump(DB), "row_ids.json": json.dumps(ids, indent=2) + "\n"}


def features():
    asyncio.run(record_features(DB))
    return {"journal.sql": dump(DB)}


def frameworks():
    # The frameworks put the time in their replies and ids, and the server's address.
    with (
        mock.patch("jalon.integrations._pydantic_runs.datetime", **{"datetime.now.return_value": to_datetime(START)}),
        mock.patch("pydantic_ai.providers.openai.OpenAIProvider.base_url", "elsewhere"),
        mock.patch("langchain_core.utils.uuid._uuid_utils_uuid7", uuid4),
    ):
        asyncio.run(record_frameworks())
    return {"journal.sql": dump(DB)}


def features_on_postgres():
    """The runs of `v2_features`, recorded on PostgreSQL itself, and dumped by `pg_dump` without its comments."""
    with postgres.Server() as server:
        asyncio.run(record_features(url := server.new_database()))
        postgres.query(url, "UPDATE limiters SET declared_at = 0")
        command = [postgres.programs() / "pg_dump", "--inserts", "--no-owner", "--no-privileges", url]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {"postgres.sql": re.sub(r"(?m)^(--.*|\\(un)?restrict .*|)\n", "", text)}


# For each name: what makes its files, their folder, and any other project that it needs.
FIXTURES = {
    "agents": (agents, "v2_agents"),
    "front_ends": (front_ends, "v2_front_ends"),
    "values": (values, "v2_values"),
    "features": (features, "v2_features", "v1_front_ends"),
    "postgres": (features_on_postgres, "v2_features", "v1_front_ends"),
    "frameworks": (frameworks, "v2_frameworks"),
}


def loaded(target, find=loading.loaded):
    return find(replace(target, file=target.file and os.path.abspath(target.file)))


def make(make_files, folder, *others):
    true_os = SimpleNamespace(**vars(os))
    with (
        anonymous_copy_of(*others, folder),
        # A command's supervisor needs the true process id.
        mock.patch("jalon.providers.processes.os", true_os),
        mock.patch("socket.gethostname", return_value="elsewhere"),
        # These leave each path relative to the working directory, so that the runs go on in any copy of the folder.
        mock.patch.object(relocation, "current", here := relocation.Relocation(".", os.getcwd())),
        mock.patch.object(relocation.Relocation, "path", make_agents.relative),
        mock.patch.object(loading, "loaded", loaded),
        mock.patch.object(runs, "target_of", lambda workflow: here.target(loading.target_of(workflow))),
        mock.patch("jalon.statemachine.engine._path", Path),
    ):
        sys.path.insert(0, os.getcwd())
        for name, text in make_files().items():
            add_file(f"{folder}/{name}", text)


if __name__ == "__main__":
    assert FORMAT_VERSION == 2, "Only a release that writes format 2 can add to its fixtures."
    sys.dont_write_bytecode = True
    # Some runs fail on purpose.
    logging.disable()
    make(*FIXTURES[sys.argv[1]])

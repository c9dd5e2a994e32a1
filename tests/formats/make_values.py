"""Write `v1_values/`'s journal and row ids. They stand for what users have, so only the first release may run it.

From `tests/`, in an environment that has that release: PYTHONHASHSEED=1 python -m formats.make_values

`make_version_2.py` records the same runs in format 2, whose files are only added to.
"""

import asyncio
import csv
import json
import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

from formats.make import FILE, dump

from jalon.journal.format.chain import KEY_VARIABLE
from jalon.journal.format.entries import Target
from jalon.statemachine.core.engine.loading import import_plug_in
from jalon.testing import Engine

FOLDER = Path(__file__).absolute().parent / "v1_values"


def calls_of(flow):
    return {
        "models": flow.models(flow.Change(name="given"), flow.Order(2, flow.Change())),
        "sets": flow.sets(frozenset("pqrs")),
        "machine": flow.edits([]),
    }


async def row_ids(engine, flow):
    """They are made from the rows' keys."""
    Path("rows.csv").write_text('name,eMail,tags,code\nA,,"[""y"", ""x""]",ab\n,b@example.com,,cd\n')
    ids = []
    for workflow in (flow.model_row, flow.dataclass_row):
        await engine.batch(workflow, "rows.csv", name=workflow.name, out="out.csv")
        with open("out.csv", encoding="utf-8-sig") as file:
            ids += [row["run"] for row in csv.DictReader(file)]
    return ids


async def record_runs(flow):
    async with Engine("journal.db") as engine:
        for id, call in calls_of(flow).items():
            call.target, call.cwd = Target("python", call.name, FILE, "flow", "."), "."
            await engine.run(call, id=id)
        await engine.reply("models", "r1", {"name": "asked"})
        await engine.signal("models", "row", {"code": "ab"})
        await engine.resume("models")
    async with Engine("rows.db") as engine:
        return await row_ids(engine, flow)


def make():
    flow = import_plug_in(str(FOLDER / FILE))
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        mock.patch.dict(os.environ, {KEY_VARIABLE: "", "JALON_HOME": "home"}),
        mock.patch("jalon.common.accounts._name_of", return_value="operator"),
        mock.patch("os.getpid", return_value=1),
        mock.patch("jalon.statemachine.core.engine.loading.loaded", lambda target: getattr(flow, target.name, None)),
    ):
        ids = asyncio.run(record_runs(flow))
        (FOLDER / "journal.sql").write_text(dump("journal.db"))
        (FOLDER / "row_ids.json").write_text(json.dumps(ids, indent=2) + "\n")


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    make()

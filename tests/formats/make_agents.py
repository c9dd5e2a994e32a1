"""Write `v1_agents/`'s journal. It stands for what users have, so only the first release may run it.

Its imports are that release's, and stay as they are when modules move. With that release installed in RELEASE:
PYTHONPATH=RELEASE/tests RELEASE/.venv/bin/python tests/formats/make_agents.py

`make_version_2.py` records the same runs in format 2, whose files are only added to.
"""

import asyncio
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

from formats.make import dump, relative_setup

import jalon
from jalon.statemachine.agents.setup import read_setup
from jalon.testing import Engine

FOLDER = Path(__file__).absolute().parent / "v1_agents"


def relative(_, path):
    return "." if path == os.getcwd() else path.removeprefix(f"{os.getcwd()}/")


async def record_runs():
    async with Engine("journal.db") as engine:
        for name in ("writer", "editor", "checker", "rewriter"):
            await engine.run(jalon.agent(f".jalon/agents/{name}.md")("Go."), id=name)


if __name__ == "__main__":
    from jalon.journal.chain import KEY_VARIABLE

    sys.dont_write_bytecode = True
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        mock.patch.dict(os.environ, {KEY_VARIABLE: "", "JALON_HOME": "home"}),
        mock.patch("jalon.statemachine.core.answers._name_of", return_value="operator"),
        mock.patch("os.getpid", return_value=1),
        # These leave each path relative to the working directory, so that the runs go on in any copy of the folder.
        mock.patch.object(read_setup, "fn", relative_setup),
        mock.patch("jalon.statemachine.core.relocation.Relocation.path", relative),
    ):
        shutil.copytree(FOLDER, folder, ignore=shutil.ignore_patterns("journal.sql", "free.txt"), dirs_exist_ok=True)
        asyncio.run(record_runs())
        (FOLDER / "journal.sql").write_text(dump("journal.db"))
        shutil.copy("free.txt", FOLDER)

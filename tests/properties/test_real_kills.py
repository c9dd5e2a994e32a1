import asyncio
import itertools
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from properties import nodes, promises
from properties.generating import WORKFLOWS
from properties.outside import OutsideOnDisk
from properties.people import RUN
from properties.searching import seeded

import jalon

SEED = int(os.environ.get("SEED", 1))


async def inspect(db):
    async with jalon.Engine(db) as engine:
        return await engine.inspect(RUN)


def may_wait_in_real_time(tree):
    """A race's loser that must settle an attempt keeps its run from parking, so nothing would advance the clock."""
    raced = (step for race, _ in tree.walk() if isinstance(race, nodes.Race | nodes.Embed) for step, _ in race.walk())
    return any({"paced", "keyed"} & set(getattr(step, "limiters", ())) for step in raced)


@pytest.mark.chaos
def test_generated_workflows_killed_at_random_moments_keep_the_promises(tmp_path):
    trees = set()
    seeded(SEED, 60)(given(WORKFLOWS)(lambda tree: trees.add(tree)))()
    trees = set(itertools.filterfalse(may_wait_in_real_time, trees))
    largest = sorted(trees, key=lambda tree: (len(list(tree.walk())), repr(tree)))[-8:]
    folders = {tmp_path / str(number): tree for number, tree in enumerate(largest)}
    for folder, tree in folders.items():
        folder.mkdir()
        (folder / "tree.json").write_text(nodes.dump(tree))

    command = [sys.executable, "-P", "-m", "properties.killing", str(tmp_path), str(SEED)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    killing = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert killing.returncode == 0, killing.stderr

    interrupted = 0
    for folder, tree in folders.items():
        print(f"Seed {SEED}, in {folder}: {tree}")
        run = asyncio.run(inspect(folder / "journal.db"))
        with closing(sqlite3.connect(folder / "journal.db")) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            auditor = promises.Auditor(connection, RUN)
            promises.check_ending(tree, run, auditor, OutsideOnDisk(folder / "effects"))
        interrupted += sum(entry.get("failure", {}).get("reason") == "interrupted" for entry in auditor.entries)
    print(f"{killing.stdout.strip()} kills, {interrupted} machines interrupted")
    assert interrupted, "no kill fell while a run was working"

"""What must be true of the disk after a power cut. Each function yields a line for each thing that isn't."""

import asyncio
import csv
import shutil
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from power.workload import JOURNAL, ROWS

import jalon


def faults_of(workload):
    """It looks at a copy, so that recovering the journal is left to the processes that start next."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(workload.disk.root, Path(folder, "disk")))
        if workload.acknowledged or workload.effects:
            yield from list(_damage(copy / JOURNAL)) or _lost_changes(copy / JOURNAL, workload.acknowledged)
        if any(kind == "backup" for kind, _, _ in workload.acknowledged):
            yield from _damage(copy / "out/backup.db")
        yield from _bad_outputs(copy / "out", workload.batches_done)
    yield from (f"effect {tag} happened {count} times" for tag, count in Counter(workload.effects).items() if count > 1)


def missing_effects(workload):
    """Once everything has been run to its end."""
    orders = {tag.partition("/")[0] for tag in workload.effects if tag.startswith("order-")}
    orders |= {run_id for kind, run_id, _ in workload.acknowledged if kind == "start"}
    rows = {f"batch{batch}-{row}" for batch in range(workload.batches_done) for row in range(ROWS)}
    due = {f"{name}/{step}" for names, steps in ((orders, 6), (rows, 2)) for name in names for step in range(steps)}
    yield from (f"effect {tag} never happened" for tag in sorted(due - set(workload.effects)))


def _damage(file):
    async def verify():
        async with jalon.Engine(file) as engine:
            return await engine.verify()

    if not file.exists():
        yield f"{file.name} is lost"
        return
    try:
        yield from (f"{file.name}: {finding.message}" for finding in asyncio.run(verify()).findings)
    except jalon.JournalError as error:
        yield str(error)


def _lost_changes(journal, acknowledged):
    with closing(sqlite3.connect(journal)) as db:
        text = "".join(body for (body,) in db.execute("SELECT body FROM entries UNION ALL SELECT body FROM inbox"))
        pruned = {run_id for (run_id,) in db.execute("SELECT run_id FROM pruned")}
    for kind, run_id, token in acknowledged:
        if kind != "backup" and run_id not in pruned and token not in text:
            yield f"the acknowledged {kind} of {run_id} is lost"


def _bad_outputs(folder, batches_done):
    """A finished batch's file has every row done. That of the one under way is whole, if it is there."""
    for number in range(batches_done + 1):
        file = folder / f"batch{number}.csv"
        states = [row["state"] for row in csv.DictReader(file.read_text().splitlines())] if file.exists() else None
        is_sound = states == ["done"] * ROWS if number < batches_done else states is None or len(states) == ROWS
        if not is_sound:
            yield f"{file.name} has the states {states}"

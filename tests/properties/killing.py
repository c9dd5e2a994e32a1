"""Runs generated workflows in child processes, and kills those with SIGKILL at random moments.

It is a program of its own because it forks, which spares each child its imports, and a test runner has threads.
"""

import asyncio
import os
import random
import select
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from properties import nodes
from properties.outside import OutsideOnDisk
from properties.people import RUN, things_to_say

import jalon
from jalon.testing import Engine

_PAUSES = (0, 0.002, 0.001, 0.004)


async def run_to_the_end(folder, tree, on_open=lambda: None):
    """The engine's own writer, threads, locks and fsync; only its clock is the kit's."""
    nodes.OUTSIDE.set(outside := OutsideOnDisk(folder / "effects", _PAUSES))
    labelled = {label: node for node, label in tree.walk()}
    async with Engine(folder / "journal.db", resources=outside) as engine:
        on_open()
        run = await engine.run(nodes.main(nodes.dump(tree)), id=RUN)
        while run.state == "waiting" or run.reason == "crashing":
            if run.reason == "crashing":
                # Three early kills in a row rightly set it aside, and a person would then resume it.
                run = await engine.resume(RUN)
                continue
            things = await things_to_say(engine, labelled, outside)
            for say in things:
                with suppress(jalon.Refused):
                    await say()
            await engine.advance(0 if things else None)
            run = await engine.inspect(RUN)


def live(folder, tree, seconds):
    """True if the child ended by itself within `seconds` of opening the journal."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            asyncio.run(run_to_the_end(folder, tree, lambda: os.write(writing, b".")))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writing)
    os.read(reading, 1)
    select.select([reading], [], [], seconds)
    os.close(reading)
    # Not yet waited for, so the id is still this child's, and a child that has ended keeps its status.
    os.kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL), f"the child failed on {tree}"
    return code == 0


def main(folder, seed):
    """Each `*/tree.json` under `folder` is run to its end. Prints the number of kills."""
    chance, kills = random.Random(seed), 0
    warm_up = nodes.Series((nodes.Step(refusals=1), nodes.Request("question")))
    (folder / "warm-up").mkdir()
    asyncio.run(run_to_the_end(folder / "warm-up", warm_up))
    for file in sorted(folder.glob("*/tree.json")):
        # The moments get later, so that a run ends however slow the machine is.
        latest = 0.01
        while not live(file.parent, nodes.load(file.read_text()), chance.uniform(0, latest)):
            kills += 1
            latest *= 1.15
    print(kills)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

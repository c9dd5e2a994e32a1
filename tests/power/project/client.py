"""Starts orders, answers them, prunes and backs up, and notes each change that Jalon acknowledges.

With `--finish` it only answers, and ends when the orders have.
"""

import asyncio
import os
import random
import sys
import uuid
from contextlib import suppress

from flow import order
from outside import note, noted

import jalon

ORDERS_AT_ONCE = 6


def acknowledge(kind, run_id="-", token="-"):
    """From now on the journal must hold `token`, unless the run is pruned."""
    note("acknowledged", f"{kind} {run_id} {token}")


async def answer(engine, request):
    token = uuid.uuid4().hex
    if request.kind == "approval":
        await engine.approve(request.run, request.id, comment=token)
    elif (tag := request.subject["input"]["tag"]) in noted("effects"):
        await engine.resolve(request.run, request.id, applied=tag, comment=token)
    else:
        await engine.resolve(request.run, request.id, retry=True, comment=token)
    acknowledge(request.kind, request.run, token)


async def signal_once(engine, run_id):
    if not any(line.startswith(f"signal {run_id} ") for line in noted("acknowledged")):
        # An earlier signal may have been recorded just before a cut, and the run may have ended on it.
        with suppress(jalon.Refused):
            await engine.signal(run_id, "go", token := uuid.uuid4().hex)
            acknowledge("signal", run_id, token)


async def add_work(engine, orders):
    if len(orders) < ORDERS_AT_ONCE:
        name = f"order-{uuid.uuid4().hex[:8]}"
        await engine.start(order(name), id=name)
        acknowledge("start", name, name)
    if random.random() < 0.03:
        await engine.prune("2s")
    if random.random() < 0.03:
        await engine.backup(os.path.join(os.environ["POWER_DISK"], "out", "backup.db"), replace=True)
        acknowledge("backup")


async def main(is_finishing):
    async with jalon.Engine() as engine:
        while True:
            orders = [run.id for run in await engine.runs() if run.id.startswith("order-")]
            if not is_finishing:
                await add_work(engine, orders)
            elif not orders:
                return
            for request in await engine.requests():
                await answer(engine, request)
            for run_id in orders:
                await signal_once(engine, run_id)
            await asyncio.sleep(0.03)


if __name__ == "__main__":
    asyncio.run(main("--finish" in sys.argv))

"""The process in which a worker runs one project's runs, so that projects share no module or directory.

python -m jalon.statemachine.workers.hand JOURNAL SOCKET RECORDED_FOLDER FOLDER_HERE
"""

import asyncio
import functools
import os
import signal
import socket
import sys
import threading
from typing import cast

import msgspec

from jalon.journal.errors import JalonError
from jalon.journal.journal import Journal
from jalon.journal.location import locate
from jalon.journal.store import Store
from jalon.statemachine.core import relocation
from jalon.statemachine.core.clock import Clock
from jalon.statemachine.core.errors import RunOwned
from jalon.statemachine.core.host import Host
from jalon.statemachine.core.tenure import Purpose, Terms
from jalon.statemachine.notices import AnnouncingHost


class Order(msgspec.Struct):
    """With no run, it means that no more will come."""

    run_id: str | None = None
    alone: bool = False
    is_offered: bool = False


class Report(msgspec.Struct):
    """`label` is None if another process had the run, or if it couldn't be taken up: then `error` says why."""

    run_id: str
    label: str | None = None
    error: str | None = None


def _take_offer(run_id: str, store: Store) -> Terms:
    if not (offer := store.fleet.take_offer(run_id)):
        raise RunOwned(f"The offer of run {run_id} is over.")
    return Terms(cast(Purpose, offer.purpose), delay_us=store.fleet.book_start(offer))


async def _carry_out(host: Host, run_id: str, order: Order, line: socket.socket) -> None:
    report = Report(run_id)
    admit = functools.partial(_take_offer, run_id) if order.is_offered else None
    try:
        run = await host.see_out(run_id, lambda: host.take_up(run_id, Terms("recover", alone=order.alone), admit=admit))
        report.label, report.error = run.label, run.error
    except RunOwned:
        pass
    except JalonError as error:
        report.error = str(error)
    _send(report, line)


def _send(report: Report, line: socket.socket) -> None:
    line.sendall(msgspec.json.encode(report) + b"\n")


async def _serve(db: str, line: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    orders: asyncio.Queue[Order] = asyncio.Queue()

    def listen() -> None:
        try:
            for text in line.makefile("rb"):
                loop.call_soon_threadsafe(orders.put_nowait, msgspec.json.decode(text, type=Order))
        finally:
            # The worker was killed. Its runs go with it, even if a step is holding up the loop.
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    try:
        host = AnnouncingHost(await Journal.open(locate(db)), Clock(), {})
    except JalonError as error:
        while run_id := (await orders.get()).run_id:
            _send(Report(run_id, error=str(error)), line)
        return
    loop.add_signal_handler(signal.SIGTERM, host.drain)
    async with asyncio.TaskGroup() as runs:
        while (order := await orders.get()).run_id is not None:
            runs.create_task(_carry_out(host, order.run_id, order, line))
    await host.close()


if __name__ == "__main__":
    relocation.current = relocation.Relocation(*sys.argv[3:])
    asyncio.run(_serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2]))))

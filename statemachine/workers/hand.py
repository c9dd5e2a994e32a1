"""The process in which a worker runs one project's runs, so that projects share no module or directory.

python -m jalon.statemachine.workers.hand JOURNAL SOCKET
"""

import asyncio
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import msgspec

from jalon.journal.errors import JalonError
from jalon.journal.journal import Journal
from jalon.statemachine.core.clock import Clock
from jalon.statemachine.core.errors import RunOwned
from jalon.statemachine.core.host import Host
from jalon.statemachine.core.tenure import Terms
from jalon.statemachine.notices import AnnouncingHost


class Order(msgspec.Struct):
    """With no run, it means that no more will come."""

    run_id: str | None = None
    alone: bool = False


class Report(msgspec.Struct):
    """`label` is None if another process had the run, or if it couldn't be taken up: then `error` says why."""

    run_id: str
    label: str | None = None
    error: str | None = None


async def _carry_out(host: Host, run_id: str, alone: bool, line: socket.socket) -> None:
    report = Report(run_id)
    try:
        run = await host.see_out(run_id, lambda: host.take_up(run_id, Terms("recover", alone=alone)))
        report.label, report.error = run.label, run.error
    except RunOwned:
        pass
    except JalonError as error:
        report.error = str(error)
    line.sendall(msgspec.json.encode(report) + b"\n")


async def _serve(path: Path, line: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    orders: asyncio.Queue[Order] = asyncio.Queue()

    def listen() -> None:
        try:
            for text in line.makefile("rb"):
                loop.call_soon_threadsafe(orders.put_nowait, msgspec.json.decode(text, type=Order))
        finally:
            # The worker was killed. Its runs go with it, even if a step is holding up the loop.
            os._exit(1)

    host = AnnouncingHost(await Journal.open(path), Clock(), {})
    loop.add_signal_handler(signal.SIGTERM, host.drain)
    threading.Thread(target=listen, daemon=True).start()
    async with asyncio.TaskGroup() as runs:
        while (order := await orders.get()).run_id is not None:
            runs.create_task(_carry_out(host, order.run_id, order.alone, line))
    await host.close()


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))))

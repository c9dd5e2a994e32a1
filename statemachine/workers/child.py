"""The process in which a worker runs one project's runs, so that projects share no module or directory.

python -m jalon.statemachine.workers.child JOURNAL SOCKET RECORDED_FOLDER FOLDER_HERE
"""

import asyncio
import functools
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Final, cast

import msgspec

from jalon.journal.errors import JalonError, NoThread
from jalon.journal.journal import Journal
from jalon.journal.location import locate
from jalon.journal.store.store import Store
from jalon.journal.threads import start_thread
from jalon.statemachine.core.clock import Clock
from jalon.statemachine.core.engine import relocation
from jalon.statemachine.core.engine.event_loop import on_signal, run_loop
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.owner import ClaimOptions
from jalon.statemachine.core.errors import RunOwned
from jalon.statemachine.core.failures import capture
from jalon.statemachine.core.state.decisions import Purpose
from jalon.statemachine.notifications.on_request import announce

# One of these is sent several times a second, to say whether a run's code is blocking the event loop.
HEARTBEAT: Final = b"\n"
BLOCKED: Final = b"!\n"
# After its last run, for the project's own exit handlers and threads.
_EXIT_SECONDS: Final = 5

_sending = threading.Lock()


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


def _take_offer(run_id: str, store: Store) -> ClaimOptions:
    if not (offer := store.coordinator.take_offer(run_id)):
        raise RunOwned(f"The offer of run {run_id} is over.")
    return ClaimOptions(cast(Purpose, offer.purpose), delay_us=store.coordinator.book_start(offer))


async def _carry_out(host: Host, run_id: str, order: Order, line: socket.socket) -> None:
    report = Report(run_id)
    admit = functools.partial(_take_offer, run_id) if order.is_offered else None
    try:
        # Not `see_out`: if this task is cancelled the process is ending, and nobody has asked for a stop.
        if run := await host.submit(run_id, ClaimOptions("recover", alone=order.alone), admit=admit).outcome:
            unread = sorted({each.name for each in run.unread_signals})
            report.label = f"{run.label}, with signals unread ({', '.join(unread)})" if unread else run.label
            report.error = run.error
    except RunOwned:
        pass
    except Exception as error:
        report.error = str(error) if isinstance(error, JalonError) else capture(error).describe()
    _send(msgspec.json.encode(report) + b"\n", line)


def _send(text: bytes, line: socket.socket) -> None:
    # If the worker is gone, this process is about to follow it.
    with _sending, suppress(OSError):
        line.sendall(text)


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

    if not start_thread("jalon-orders", listen):
        sys.exit(str(NoThread()))
    try:
        host = Host(await Journal.open(locate(db)), Clock(), {}, announce)
    except JalonError as error:
        while run_id := (await orders.get()).run_id:
            _send(msgspec.json.encode(Report(run_id, error=str(error))) + b"\n", line)
        return
    on_signal(signal.SIGTERM, host.drain)
    host.watchdog.allow_interrupts()
    host.watchdog.on_tick = lambda is_blocked: _send(BLOCKED if is_blocked else HEARTBEAT, line)
    if host.watchdog.start():
        _send(HEARTBEAT, line)
    async with asyncio.TaskGroup() as runs:
        while (order := await orders.get()).run_id is not None:
            runs.create_task(_carry_out(host, order.run_id, order, line))
    await host.close()
    host.release()
    if host.threads.running:
        # Python's exit waits for every pool's threads, and one that a step left behind may never end.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_SECONDS)


if __name__ == "__main__":
    relocation.current = relocation.Relocation(*sys.argv[3:])
    run_loop(_serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2]))))

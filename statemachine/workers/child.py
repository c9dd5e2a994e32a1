"""The process that the pool starts for one project. The two exchange lines of JSON over a socket.

python -m jalon.statemachine.workers.child JOURNAL SOCKET serve RECORDED_FOLDER FOLDER_HERE
python -m jalon.statemachine.workers.child JOURNAL SOCKET call MODULE:FUNCTION
"""

import asyncio
import json
import os
import pkgutil
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any, Final, cast

import msgspec

from jalon.journal.errors import JalonError, NoThread
from jalon.journal.location import locate
from jalon.journal.queries import batches
from jalon.journal.store.store import Store
from jalon.journal.threads import start_thread
from jalon.statemachine.core.clock import Clock
from jalon.statemachine.core.engine import relocation
from jalon.statemachine.core.engine.event_loop import on_signal, run_loop
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.owner import ClaimOptions
from jalon.statemachine.core.errors import NotServed, RunOwned
from jalon.statemachine.core.failures import capture
from jalon.statemachine.core.state.decisions import Purpose
from jalon.statemachine.core.views.run import Run
from jalon.statemachine.notifications.hooks import open_host

# One of these is sent several times a second, to say whether a run's code is blocking the event loop.
HEARTBEAT: Final = b""
BLOCKED: Final = b"!"
# How long the project's own exit handlers and threads get after the last run.
_EXIT_SECONDS: Final = 5

_sending = threading.Lock()


class Order(msgspec.Struct):
    """Asks a project's process to claim a run, and to run it until it ends or parks."""

    run_id: str
    # The run may crash or block its process, so no other run shares that process.
    alone: bool = False
    # The run is a batch's row, which the batch has offered to the workers.
    is_offered: bool = False


class Report(msgspec.Struct):
    """The answer to an order. `label` is the run's state, as people see it.

    It is None if another process had the run, or if the run couldn't be started. In the second case `error` says why.
    """

    run_id: str
    label: str | None = None
    error: str | None = None


async def _claim_and_run(host: Host, order: Order) -> Run[Any] | None:
    """Run the order's run until it ends or parks. Gives None if it was already over."""

    def take_offer(store: Store) -> ClaimOptions:
        if not (offer := store.coordinator.take_offer(order.run_id)):
            raise RunOwned(f"The offer of run {order.run_id} is over.")
        booking = batches.book_start(store, offer.batch, offer.gap_us)
        return ClaimOptions(cast(Purpose, offer.purpose), booking=booking, gives_way=True)

    # `run_until_parked` would record a stop if this task were cancelled. Here a cancellation only means that the
    # process is ending, and nobody has asked for a stop.
    options = ClaimOptions("recover", alone=order.alone, gives_way=True)
    return await host.submit(order.run_id, options, admit=take_offer if order.is_offered else None).outcome


async def _execute(host: Host, order: Order, parent: socket.socket) -> None:
    report = Report(order.run_id)
    try:
        if run := await _claim_and_run(host, order):
            unread = sorted({each.name for each in run.unread_signals})
            report.label = f"{run.label}, with signals unread ({', '.join(unread)})" if unread else run.label
            report.error = run.error
    except (RunOwned, NotServed):
        pass
    except Exception as error:
        report.error = str(error) if isinstance(error, JalonError) else capture(error).describe()
    _send(msgspec.json.encode(report), parent)


def _send(message: bytes, parent: socket.socket) -> None:
    # If the parent is gone there is nobody to tell, and this process is about to end too.
    with _sending, suppress(OSError):
        parent.sendall(message + b"\n")


async def _serve(db: str, parent: socket.socket) -> None:
    """Execute a worker's orders side by side, until it sends null to say that no more will come."""
    loop = asyncio.get_running_loop()
    orders: asyncio.Queue[Order | None] = asyncio.Queue()

    def receive() -> None:
        try:
            for message in parent.makefile("rb"):
                loop.call_soon_threadsafe(orders.put_nowait, msgspec.json.decode(message, type=Order | None))
        finally:
            # The worker was killed. Its runs must end with it, even if a step is blocking the event loop.
            os._exit(1)

    if not start_thread("jalon-orders", receive):
        sys.exit(str(NoThread()))
    try:
        host = await open_host(locate(db), Clock(), {})
    except JalonError as error:
        while order := await orders.get():
            _send(msgspec.json.encode(Report(order.run_id, error=str(error))), parent)
        return
    on_signal(signal.SIGTERM, host.drain)
    host.watchdog.allow_interrupts()
    host.watchdog.on_tick = lambda is_blocked: _send(BLOCKED if is_blocked else HEARTBEAT, parent)
    if host.watchdog.start():
        _send(HEARTBEAT, parent)
    async with asyncio.TaskGroup() as runs:
        while order := await orders.get():
            runs.create_task(_execute(host, order, parent))
    await host.close()
    host.release()
    if host.threads.running:
        # Python's exit waits for the threads of every thread pool, and one that a step left behind may never end.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_SECONDS)


def _call(db: str, parent: socket.socket, function: str) -> None:
    """Call a function for `pool.map_projects`. No event loop is running, so the code that it imports may start one."""
    try:
        if arguments := parent.makefile("rb").readline():
            call = pkgutil.resolve_name(function)
            call(db, lambda reports: _send(json.dumps(reports).encode(), parent), *json.loads(arguments))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _main(db: str, descriptor: str, mode: str, *arguments: str) -> None:
    parent = socket.socket(fileno=int(descriptor))
    # A command that a step leaves running must not keep the socket open.
    parent.set_inheritable(False)
    if mode == "call":
        _call(db, parent, *arguments)
    else:
        relocation.current = relocation.Relocation(*arguments)
        run_loop(_serve(db, parent))


if __name__ == "__main__":
    _main(*sys.argv[1:])

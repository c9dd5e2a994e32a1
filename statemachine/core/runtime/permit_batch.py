"""What an engine has to tell the limiters or ask of them, gathered into one transaction."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Final, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from jalon.common.times import SECOND
from jalon.journal.limiters.queue import Queue
from jalon.journal.limiters.records import Settings, Ticket
from jalon.journal.store.store import Store

_log: Final = logging.getLogger("jalon")


class Declaration(NamedTuple):
    """`since` is the monotonic time at which this process came to have these settings."""

    settings: Settings
    since: float


class Permit(Struct, eq=False):
    """A ticket, as the task that asked for it sees it. `on_change` is called when it is held, or its wait is long."""

    ticket: Ticket
    # Done once the ticket has been served or queued.
    answered: "asyncio.Future[None]"
    # Whether to count the wait as long if its key has a backlog.
    gives_way: bool
    has_rate: bool
    on_change: Callable[[], object] = bool
    is_held: bool = False
    is_long: bool = False
    is_over: bool = False
    queued_at: int = 0
    begun_at: int | None = None
    report: asyncio.TimerHandle | None = None


class Batch(Struct):
    """What goes into one transaction."""

    declarations: dict[str, Declaration] = {}
    changes: list[Callable[[Queue], object]] = []
    # Tickets that are queued for other runs, unless those have theirs already.
    proxies: list[Ticket] = []
    requests: list[Permit] = []
    has_release: bool = False


class Outcome(Struct):
    # For each declaration: the settings that were in force, and those that are now.
    settings: list[tuple[Settings, Settings]] = []
    # Those that were asked for and got their permits, and all of any process that had waited and got theirs.
    held: list[Ticket] = []
    served: list[Ticket] = []
    long: set[int] = set()


def apply(store: Store, batch: Batch, near_us: int) -> Outcome:
    """The outcome is filled in at the end of the transaction."""
    outcome = Outcome()
    store.limiter_changes.append(lambda queue: _apply(queue, batch, near_us, outcome))
    store.db.must_sync |= bool(batch.declarations)
    return outcome


def _apply(queue: Queue, batch: Batch, near_us: int, outcome: Outcome) -> None:
    for settings, since in batch.declarations.values():
        outcome.settings.append(queue.declare(settings, round((time.monotonic() - since) * SECOND)))
    for change in batch.changes:
        change(queue)
    asked = [*((permit.ticket, permit) for permit in batch.requests), *((it, None) for it in batch.proxies)]
    for given, permit in sorted(asked, key=lambda pair: (-pair[0].priority, pair[0].number)):
        if permit is None and queue.find(given.run_id, given.place):
            continue
        # It is a copy, since the transaction may be made again.
        queue.request(ticket := replace(given))
        if permit and ticket.state == "held":
            outcome.held.append(ticket)
        elif permit:
            least_us, has_backlog = queue.estimate_wait(ticket, near_us)
            if least_us > near_us or (has_backlog and permit.gives_way):
                outcome.long.add(ticket.serial)
    outcome.served = queue.served


def log_conflict(ours: Settings, old: Settings, present: Settings) -> None:
    if present != ours:
        message = "The limiter %s allows %s, as a process that started later declared. This one's %s is not used."
        _log.warning(message, ours.name, present.describe(), ours.describe())
    elif old != ours:
        message = "The limiter %s now allows %s in every process, since this one started last. It allowed %s."
        _log.warning(message, ours.name, ours.describe(), old.describe())

"""Connects a host to all who are told of its runs."""

from typing import Any

from jalon.journal.format.entries import Entry, RequestOpened
from jalon.journal.journal import Journal
from jalon.journal.location import Location
from jalon.statemachine.core.clock import Clock
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.notifications.on_end import EndAnnouncer
from jalon.statemachine.notifications.on_event import EventHook, OnEvent
from jalon.statemachine.notifications.on_request import announce


async def open_host(location: Location, clock: Clock, resources: Any) -> Host:
    """A host that runs the commands which the settings name."""
    host = Host(await Journal.open(location), clock, resources, announce)
    ends = EndAnnouncer(host)

    def tell(run_id: str, seq: int, entry: Entry) -> None:
        if not isinstance(entry, RequestOpened):
            ends.announce(run_id, seq)

    host.journal.writer.news_listeners.append(tell)
    return host


def add_hook(host: Host, on_event: OnEvent) -> None:
    hook = host.cache.get(EventHook, lambda: EventHook(host, on_event))
    host.journal.writer.news_listeners.append(lambda run_id, _, entry: hook.add(run_id, entry))

"""What the command line and the dashboard need from an `Engine` that is not part of its public API."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jalon.journal.queries import limiters
from jalon.statemachine.engine import Engine

# Imported where it is used, so that other commands don't pay for it.
if TYPE_CHECKING:
    from jalon.statemachine.tokens import Tokens


async def list_woken(engine: Engine) -> list[str]:
    """The ids of the ready runs that have a place at a limiter. There are none once the engine is draining."""
    limited = await engine._host.read(limiters.runs_with_tickets)
    return await engine.resumable(list(limited)) if limited and not engine._host.is_draining else []


def tokens_of(engine: Engine) -> "Tokens":
    from jalon.statemachine.tokens import Tokens

    return Tokens(engine._host)


async def list_obstacles(engine: Engine, id: str, request_ids: Sequence[str]) -> list[str]:
    """Why nothing will follow from the answers to these requests, if anything is known to be in the way."""
    from jalon.journal.queries.requests import places_in
    from jalon.statemachine.browsing.cards import read_cards
    from jalon.statemachine.browsing.obstacles import NoteBook

    host = engine._host
    cards = await host.read(
        lambda reader: read_cards(reader, places_in(reader, id, request_ids), NoteBook(), host.now())
    )
    return list(dict.fromkeys(card.obstacle for card in cards if card.obstacle))


def own_process(engine: Engine) -> None:
    """For the command line: the process has nothing else to do, so code that blocks its loop may be ended."""
    engine._host.watchdog.allow_interrupts()


def serving_task(engine: Engine) -> "asyncio.Task[None] | None":
    """It ends once the engine has been drained. None if the engine is not open, or serves nothing."""
    return engine._serving


def is_stalled(engine: Engine) -> bool:
    return engine._host.journal.is_stalled

"""A new run that starts as a copy of another, up to one of its entries. The other is only read."""

import dataclasses
import itertools
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec.structs import replace

from jalon.journal.format import entries as e
from jalon.journal.format.chain import KEY_VARIABLE, chain_for_new_runs, chain_of
from jalon.journal.rows import Snapshot
from jalon.journal.store.store import Store
from jalon.journal.values.codec import JSON
from jalon.statemachine.audit.places import check_seq, list_places, read_whole
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.core.state import decisions
from jalon.statemachine.core.state.history import History, fold
from jalon.statemachine.core.state.records import GroupRecord, walk

Outcome = Literal["done", "failed", "unknown"]


@dataclasses.dataclass(frozen=True)
class Repeat:
    """An effectful step that the original started after the point of the fork, and how it ended there."""

    seq: int
    path: str
    step: str
    effect: e.Effect
    input: Any
    outcome: Outcome = "unknown"

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


async def _read_forkable(host: Host, run_id: str, at: int) -> Snapshot:
    snapshot = await read_whole(host, run_id)
    # Without its key the original is read unchecked, and a fork would put a new chain on whatever it holds.
    chain_of(run_id, snapshot.row.key_id)
    if chain_for_new_runs().key_id != snapshot.row.key_id:
        raise Refused(
            f"Run {run_id} is not keyed, and a fork would vouch for its entries with your key. "
            f"Fork it with {KEY_VARIABLE} unset."
        )
    check_seq(snapshot, at)
    places = list(list_places(snapshot.entries, every_entry=True))
    if obstacle := places[at - 1].obstacle:
        free = [place.seq for place in places if place.obstacle is None]
        nearest = [*[seq for seq in free if seq < at][-1:], *[seq for seq in free if seq > at][:1]]
        raise Refused(
            f"Run {run_id} can't be forked at entry {at}, where {obstacle}. "
            + (f"Fork it at {' or '.join(map(str, nearest))}." if nearest else "Fork one of those.")
        )
    return snapshot


async def repeats(host: Host, run_id: str, at: int) -> list[Repeat]:
    entries = (await _read_forkable(host, run_id, at)).entries
    found: dict[int, Repeat] = {}
    latest: dict[tuple[str, int], int] = {}
    for seq, entry in enumerate(entries[at:], at + 1):
        if isinstance(entry, e.StepStarted) and entry.effect != "none":
            found[seq] = Repeat(seq, entry.path, entry.name, entry.effect, JSON.load(entry.input))
            latest[entry.path, entry.position] = seq
        elif isinstance(entry, e.StepFinished | e.AttemptFailed | e.AttemptVoided):
            attempt = found.get(latest.pop((entry.path, entry.position), 0))
            if attempt and isinstance(entry, e.AttemptVoided):
                del found[attempt.seq]
            elif attempt and not (isinstance(entry, e.AttemptFailed) and entry.may_have_applied):
                outcome: Outcome = "done" if isinstance(entry, e.StepFinished) else "failed"
                found[attempt.seq] = dataclasses.replace(attempt, outcome=outcome)
    return list(found.values())


async def fork(host: Host, run_id: str, at: int, fork_id: str, changes: Sequence[e.Entry] = ()) -> None:
    """Record the fork, ready to be resumed. Its entries have the same numbers as those they are copies of."""
    original, *copied = (await _read_forkable(host, run_id, at)).entries[:at]
    assert isinstance(original, e.RunCreated)
    now, nonce = host.clock.now(), secrets.token_hex(16)
    created = replace(original, at=now, nonce=nonce, name=None, parent=None, batch=None, fork_of=(run_id, at))
    created.debounce = created.starts_at = created.row = None
    entries = [replace(entry, nonce=nonce) if isinstance(entry, e.HistorySummed) else entry for entry in copied]
    history = fold([created, *entries], compact=True)
    entries += history.apply_new(itertools.chain(_opening(history, now), changes), now)

    def job(store: Store) -> None:
        lease = store.create(fork_id, created, own=False)
        if lease is None:
            raise InvalidInput(f"Run {fork_id} already exists. Give the fork another id.")
        for entry in entries:
            lease.add(entry)
        store.append([lease.take()])

    await host.transact(job)
    host.share_workflow(run_id, fork_id)


def _opening(history: History, now: int) -> Iterator[e.Entry]:
    """The fork's own first entries. Each is made from the history as those before it leave it."""
    yield e.RunForked()
    # The point may fall between a race's decision and the end of its losers.
    for race in [group for group in walk(history.root) if isinstance(group, GroupRecord)]:
        for index, branch in race.branches.items() if race.opened.kind == "race" else ():
            if race.decided not in (None, index):
                yield from decisions.abandon(branch, "It lost the race.")
    # Its deadline has probably passed. The code asks again, with the whole of its time-out.
    for request in history.open_requests():
        if request.opened.deadline is not None:
            yield e.RequestClosed(request.opened.id, "withdrawn")
    yield from decisions.suspend(history.root)
    if history.root.state == "waiting":
        yield e.RunParked(now)

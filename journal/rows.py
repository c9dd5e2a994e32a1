"""The plain records that a store returns, on either backend."""

from msgspec import Struct

from jalon.journal.format.chain import chain_of
from jalon.journal.format.entries import Entry, Message, Reason, RequestAnswered, RequestOpened, State
from jalon.journal.lease import Lease


class RunRow(Struct, gc=False):
    """A run's row in the `runs` table. `state` is the state of its root machine."""

    id: str
    name: str | None
    workflow: str
    state: State
    reason: Reason | None
    error: str | None
    final: bool
    created_at: int
    updated_at: int
    wake_at: int | None
    seq: int
    head: bytes
    owner: str | None
    epoch: int
    key_id: str
    # The name that an engine must serve to run it, and the version. They are as in `Target`.
    served: str | None
    version: str | None
    # Both are JSON objects.
    tags: str | None
    status: str | None
    last_chunk: int
    priority: int
    # For a run that was delayed or debounced: when it may start.
    starts_at: int | None
    cost: float
    # Someone has cancelled it. It is not over until its clean-up has run.
    has_cancel: bool
    batch: str | None
    open_requests: int
    is_owned: bool = False

    @property
    def has_ended(self) -> bool:
        """Done, or in an error that it won't recover from by itself. A `resume` may still retry it."""
        return self.state in ("done", "error") and self.reason != "interrupted"

    @property
    def due_at(self) -> int | None:
        """When time alone makes it ready, if it is pending or waiting."""
        return self.starts_at if self.state == "pending" else self.wake_at

    def lease(self, epoch: int) -> Lease:
        return Lease(self.id, epoch, self.seq, self.head, chain_of(self.id, self.key_id))


class ChunkRow(Struct, gc=False):
    """What a step emitted. `value` is JSON."""

    path: str
    step: str
    attempt: int
    value: str


class RequestRow(Struct):
    run_id: str
    opened: RequestOpened
    state: str
    answer: RequestAnswered | None


class InboxMessage(Struct):
    """A message in a run's inbox, with the epoch that the run had when the message was read."""

    number: int
    run_id: str
    epoch: int
    message: Message


class Snapshot(Struct):
    """A run at one instant. Unless `is_whole`, it omits the entries between the first entry and the last summary."""

    row: RunRow
    entries: list[Entry]
    inbox: list[InboxMessage]
    is_whole: bool = True
    bytes_since_summary: int = 0
    # False if the hashes couldn't be checked, because the chain's key was missing.
    is_checked: bool = True

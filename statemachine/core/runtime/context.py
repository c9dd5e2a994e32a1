"""Which workflow or step is running in the current task or thread, and what a step can ask of the engine."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Final, NoReturn, Protocol, cast

import msgspec
from msgspec import Raw

from jalon.journal.errors import JournalError, Unstorable
from jalon.journal.format.entries import StepSaved, StepStarted
from jalon.journal.rows import ChunkRow
from jalon.journal.values.canonical import plain, to_json
from jalon.journal.values.codec import Codec
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.core.runtime.activity import EMBEDDED
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.runtime.turns import Turn, read_turn
from jalon.statemachine.core.state.money import Money, read_amount
from jalon.statemachine.core.state.records import StepRecord
from jalon.statemachine.core.text import storable_text

MAX_CHUNK_BYTES: Final = 64 * 2**10
MAX_CHUNKS: Final = 1_000_000
MAX_EMITTED_BYTES: Final = 64 * 2**20
MAX_SAVED_BYTES: Final = 256 * 2**10
_LOOP_CHECK_SECONDS: Final = 0.25


class StepCodecs(Protocol):
    @property
    def result(self) -> Codec: ...
    @property
    def any_value(self) -> Codec: ...


class Done:
    """Lets a call that has nothing to wait for be awaited all the same, since everything around it is."""

    def __await__(self) -> Generator[Any, Any, None]:
        yield from ()


class StepContext:
    """What `jalon.current()` returns. `key` is the same for every attempt of one step of one run."""

    # A front end that hands secrets to the step sets this, to take them out of what the step logs.
    redact: Callable[[str], str] = str
    # True only in the code that `jalon.embed` runs.
    is_embedded = False
    # The attempt has ended, though a thread or a task that it left behind may still hold this.
    is_over = False
    # They are recorded with the attempt's outcome.
    turns: tuple[Turn, ...] = ()
    _chunks = _emitted_bytes = 0

    def __init__(self, scope: Scope, intent: StepStarted, codecs: StepCodecs) -> None:
        execution = scope.execution
        self.run_id = execution.id
        self.key = intent.key
        self.attempt = intent.attempt
        self.resources = execution.services.resources
        self.name = intent.name
        self.effect = intent.effect
        self.scope = scope
        self.threads = execution.threads
        self.position = intent.position
        self.thread = threading.get_ident()
        # What it has handed to executors and is still running there.
        self.offloaded: set[asyncio.Future[Any]] | None = None
        self._codecs = codecs

    def on_loop(self, action: Callable[[], object]) -> None:
        """Call `action` on the event loop, which alone may record anything, without waiting for it."""
        if self.thread == threading.get_ident():
            action()
        else:
            # The loop is gone if this is a thread that was left behind.
            with suppress(RuntimeError):
                self.scope.scheduler.loop.call_soon_threadsafe(action)

    def end(self) -> None:
        self.is_over = True
        if self._chunks:
            self.scope.execution.services.chunks.flush()

    def emit(self, chunk: object) -> Awaitable[None]:
        """Send a token or a progress note to the readers of the run's `stream`. It never waits for the disk."""
        data = as_json(chunk, "A chunk", MAX_CHUNK_BYTES, "Emit it in pieces.")
        if self._chunks >= MAX_CHUNKS or self._emitted_bytes + len(data) > MAX_EMITTED_BYTES:
            raise InvalidInput(
                f"{self.name} is past the limit of {MAX_CHUNKS:,} chunks or {MAX_EMITTED_BYTES // 2**20} MiB of them "
                "in one attempt. Emit less, or split the step."
            )
        self._chunks += 1
        self._emitted_bytes += len(data)
        execution, row = self.scope.execution, ChunkRow(self.scope.path, self.name, self.attempt, data.decode())

        def add() -> None:
            if not (self.is_over or execution.crash):
                execution.services.chunks.add(execution.lease, row)

        self.on_loop(add)
        return Done()

    def spend(self, amount: Money) -> Awaitable[None]:
        """Record money that this attempt has spent, whether or not it goes on to succeed."""
        if spent := read_amount(amount, f"What {self.name} spends"):
            self.on_loop(lambda: self.scope.spend(self.name, spent))
        return Done()

    def spend_unknown(self, what: str) -> None:
        """Record that this attempt has used something whose price is not known, so the run's cost says so."""
        name = storable_text(str(what), 200) or self.name
        self.on_loop(lambda: self.scope.spend_unknown(self.name, name))

    def record_turn(
        self,
        agent: str,
        messages: Sequence[Mapping[str, Any]],
        *,
        conversation: str = "",
        model: str = "",
        provider: str = "",
        input_tokens: int = 0,
        output_tokens: int = 0,
        cache_read_tokens: int = 0,
        cache_write_tokens: int = 0,
    ) -> None:
        """Record a call to a model: its tokens, and the messages that it added to the agent's conversation.

        A message has a `role`, and any of `text`, `tool_calls` (`id`, `name`, `arguments`) and `tool_call_id`. Name
        the `conversation` if one agent has several in a workflow. `input_tokens` includes the cached ones.
        """
        given = {
            "agent": agent,
            "conversation": conversation,
            "messages": messages,
            "model": model,
            "provider": provider,
        }
        tokens = {"input_tokens": input_tokens, "output_tokens": output_tokens}
        cached = {"cache_read_tokens": cache_read_tokens, "cache_write_tokens": cache_write_tokens}
        self.turns += (read_turn(self.name, given | tokens | cached),)

    @property
    def saved(self) -> Any:
        """What this step last saved, in this attempt or an earlier one. None if it has saved nothing."""
        record = self.scope.record.operations.get(self.position)
        saved = record.saved if isinstance(record, StepRecord) else None
        return saved and self._codecs.any_value.load(saved.value, saved.notes)

    def save(self, value: object) -> Awaitable[None]:
        """Keep a value for this step's next attempt and its reconcile. It is on disk when this returns.

        In an async step, await it.
        """
        try:
            data, notes, _ = self._codecs.any_value.record(value)
        except Unstorable as error:
            raise InvalidInput(f"What {self.name} saves can't be stored: {error}.") from None
        check_size(len(data), "A saved value", MAX_SAVED_BYTES, "Keep it elsewhere, and save its address.")
        entry, loop = StepSaved(self.scope.path, self.position, data, notes), self.scope.scheduler.loop
        if self.thread == threading.get_ident():
            return self._commit(entry)

        async def commit() -> None:
            await self._commit(entry)

        if not loop.is_closed():
            committing = asyncio.run_coroutine_threadsafe(commit(), loop)
            self.threads.note_waiting_for_loop()
            while not loop.is_closed():
                if futures.wait([committing], _LOOP_CHECK_SECONDS).done:
                    committing.result()
                    return Done()
        raise JournalError(f"{self.name} saved nothing, since its engine has closed.")

    def _commit(self, entry: StepSaved) -> "asyncio.Future[None]":
        execution = self.scope.execution
        if self.is_over:
            raise Refused(f"{self.name} saved nothing, since this attempt of it has already ended.")
        committed: asyncio.Future[None] = self.scope.scheduler.loop.create_future()

        def report(_: object) -> None:
            if not committed.done() and execution.crash:
                committed.set_exception(JournalError(f"{self.name} may not have saved its value: {execution.crash}"))
            elif not committed.done():
                committed.set_result(None)

        # A later attempt goes on from here, and won't emit again what came before.
        execution.services.chunks.flush()
        execution.append(entry)
        execution.flush().add_done_callback(report)
        return committed

    def encode_result(self, value: object) -> str:
        """Return text from which `decode_result` gives back this result of the step, to keep beside its effect."""
        try:
            return msgspec.json.encode(self._codecs.result.record(value)[:2]).decode()
        except Unstorable as error:
            raise InvalidInput(f"The result of {self.name} can't be stored: {error}.") from None

    def decode_result(self, text: str) -> Any:
        return self._codecs.result.load(*msgspec.json.decode(text, type=tuple[Raw, Raw]))


class _WorkflowContext:
    """What `jalon.current()` returns in workflow code."""

    def __init__(self, scope: Scope) -> None:
        self.run_id = scope.execution.id
        self.is_embedded = EMBEDDED.get() is not None

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InvalidInput(f"In a workflow, jalon.current() has only `run_id`. Use `{name}` inside a step.")


def as_json(value: object, what: str, most_bytes: int, advice: str) -> bytes:
    """Encode a value that is only ever read as JSON."""
    try:
        data = to_json(plain(value), sort_keys=False)
    except Unstorable as error:
        raise InvalidInput(f"{what} can't be stored: {error}.") from None
    check_size(len(data), what, most_bytes, advice)
    return data


def check_size(size: int, what: str, most: int, advice: str) -> None:
    if size > most:
        raise InvalidInput(f"{what} of {size:,} bytes is past the limit of {most // 2**10} KiB of JSON. {advice}")


RUNNING: Final[ContextVar[Scope | StepContext | None]] = ContextVar("jalon", default=None)


def current() -> StepContext:
    """Return the context of the running step or workflow. Raises `InvalidInput` anywhere else.

    In a step, the context has `run_id`, `key`, `attempt` and `resources`, and methods such as `emit`, `save` and
    `spend`. In a workflow, it has only `run_id` and `is_embedded`.
    """
    running = RUNNING.get()
    if running is None:
        raise InvalidInput(
            "jalon.current() describes the running step or workflow, so it can only be called inside one."
        )
    return running if isinstance(running, StepContext) else cast(StepContext, _WorkflowContext(running))


def current_scope() -> Scope:
    """The scope whose code, or whose step, is running."""
    running = RUNNING.get()
    assert running is not None, "only a run's code has a scope"
    return running.scope if isinstance(running, StepContext) else running

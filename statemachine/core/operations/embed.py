"""`jalon.embed` and `jalon.keyed`: durable calls from async code that makes its own tasks."""

import inspect
import weakref
from collections.abc import Coroutine
from typing import Any, Final, TypeVar, cast

from jalon.journal.format import entries as e
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.operations.embedded_code import EmbeddedCode
from jalon.statemachine.core.operations.embedding import Embedding
from jalon.statemachine.core.runtime.activity import EMBEDDED
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.context import RUNNING
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.records import GroupRecord
from jalon.statemachine.core.text import storable_text

T = TypeVar("T")

_MAX_KEY_CHARACTERS: Final = 1000


class _EmbedCall(Call[T]):
    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine
        # A replay may have no need to run it, which is not the mistake that Python would warn of. `__del__` could come
        # too late for that, in a cycle.
        self._closing = weakref.finalize(self, coroutine.close)
        super().__init__("embed")

    async def perform(self, scope: Scope, position: int) -> T:
        if position not in scope.record.operations:
            scope.begin()
            scope.execution.append(e.GroupOpened(scope.path, position, "embed", 0, ()))
        record = self.recorded(scope, position, GroupRecord)
        if record is None or record.opened.kind != "embed":
            raise self.mismatch(scope, position)
        self._closing.detach()
        return cast(T, await Embedding(scope, record).run(self._coroutine))


def embed(coroutine: Coroutine[Any, Any, T]) -> Call[T]:
    """In a workflow, run async code that creates its own asyncio tasks. Awaiting the call returns the code's result.

    The code makes its durable calls through `jalon.keyed`. A resume runs the code again, and delivers the recorded
    outcomes in their original order. The code's result is not stored, so it may be any object.
    """
    if isinstance(coroutine, Call):
        coroutine.close()
        raise InvalidInput(f"jalon.embed is for plain async code, and {coroutine.name} is a durable call. Await it.")
    if not inspect.iscoroutine(coroutine):
        raise InvalidInput(f"jalon.embed takes a coroutine, as in jalon.embed(main()), not {coroutine!r:.80}.")
    return _EmbedCall(coroutine)


def keyed(key: str, call: Call[T]) -> Coroutine[Any, Any, T]:
    """Make a durable call from any task under `jalon.embed`. Await it for the call's result.

    Jalon identifies the call by `key` instead of by its order. A key is text of up to 1,000 characters, and you can
    reuse it once its last call has ended.
    """
    if not isinstance(call, Call):
        if inspect.iscoroutine(call):
            call.close()
        raise InvalidInput(
            f"jalon.keyed runs a call of a step, a workflow or one of Jalon's waits, and got a {type(call).__name__}. "
            "Decorate the function with @jalon.step or @jalon.workflow. jalon.patched is awaited with no key."
        )
    # Taken now, since a task may be cancelled before it starts, and its call would then look forgotten.
    call.take()
    code = EMBEDDED.get()
    if not isinstance(code, EmbeddedCode) or RUNNING.get() is not code.scope:
        raise InvalidInput(
            f"jalon.keyed is for the code that jalon.embed runs. Elsewhere in a workflow, await {call.name} itself; "
            "a step can't make durable calls."
        )
    if not isinstance(key, str) or not 0 < len(key) <= _MAX_KEY_CHARACTERS:
        raise code.scope.refuse(f"A call's key is text of 1 to {_MAX_KEY_CHARACTERS:,} characters, not {key!r:.80}.")
    return cast(Coroutine[Any, Any, T], code.ask(storable_text(key, 8 * _MAX_KEY_CHARACTERS), call))

"""What the adapters share: a framework's model calls, tool calls and approvals, as keyed calls of one embed."""

import asyncio
import copy
import dataclasses
import functools
import inspect
import typing
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any, Final, Literal, TypeVar

import msgspec
import pydantic

import jalon
from jalon.integrations import _context_changes, _errors, _turns

T = TypeVar("T")
# An `embedded` tool or node is no step: it runs again at each resume, and the agents that it calls are durable.
Effect = Literal["none", "idempotent", "once", "embedded"]
Effects = Mapping[str, Effect]
Body = Callable[[], Awaitable[Any]]
_Make = Callable[[str, jalon.Call[Any]], Awaitable[Any]]

# A step's result is the tool's own, which is also what `resolve --applied` gives. Anything else is under this key.
OUTCOME: Final = "$outcome"
_CHANGES: Final = "$changes"
_LONGEST_KEY_PART: Final = 80
_EXCERPT_CHARACTERS: Final = 200

_SESSION: Final[ContextVar["Session | None"]] = ContextVar("jalon session", default=None)
_BODY: Final[ContextVar[Body]] = ContextVar("jalon body")


def read_effects(given: Effects | None) -> Effects:
    kinds = typing.get_args(Effect)
    if not isinstance(given or {}, Mapping):
        raise jalon.InvalidInput(f'effects gives each name its effect, as in {{"lookup": "none"}}, not {given!r:.80}.')
    for name, effect in (given or {}).items():
        if not isinstance(name, str) or effect not in kinds:
            raise jalon.InvalidInput(
                f"effects has {name!r:.80}: {effect!r:.80}. Give a name one of: {', '.join(kinds)}."
            )
    return dict(given or {})


def where() -> Literal["outside", "step", "workflow", "embedded"]:
    try:
        running = jalon.current()
    except jalon.InvalidInput:
        return "outside"
    if running.is_embedded:
        return "embedded"
    try:
        return "step" if running.key else "workflow"
    except jalon.InvalidInput:
        return "workflow"


def current_session() -> "Session | None":
    """None outside a workflow and inside a step, where an agent runs as it does without Jalon."""
    if (place := where()) in ("outside", "step"):
        return None
    if place == "workflow" or (session := _SESSION.get()) is None:
        raise jalon.InvalidInput(
            "An agent was called straight from a workflow, so nothing that it did would be recorded. "
            "Call it with the `run` of its module in jalon.integrations, as in: await run(agent, prompt)"
        )
    return session


def emit(text: str) -> None:
    if text and where() == "step":
        jalon.current().emit(text)


def start(name: str, work: Callable[[], Coroutine[Any, Any, T]], effects: Effects | None, *, stream: bool) -> Any:
    """Return the embed that does `work`. An agent that another one calls joins that one's embed instead."""
    own, place, outer = read_effects(effects), where(), _SESSION.get()

    async def in_session(session: Session) -> T:
        with session.entered():
            return await work()

    if place in ("outside", "step"):
        return work()
    if place == "embedded" and outer:
        session = outer.child(name)
        session.effects, session.streams = {**outer.effects, **own}, stream or outer.streams
        return in_session(session)
    return jalon.embed(in_session(Session("", own, stream)))


@dataclasses.dataclass
class Session:
    """One run of an agent, or one call within it. Its keys start with `prefix`."""

    prefix: str
    effects: Effects
    streams: bool
    _make: _Make = dataclasses.field(default_factory=lambda: functools.partial(_make_call, set()))
    _restored: set[str] = dataclasses.field(default_factory=set)
    _children: Counter[str] = dataclasses.field(default_factory=Counter)
    # The agents whose conversations have begun.
    speakers: set[str] = dataclasses.field(default_factory=set)
    _digest: _turns.PromptDigest = dataclasses.field(default_factory=_turns.PromptDigest)

    def child(self, name: str) -> "Session":
        self._children[name] += 1
        again = f" {self._children[name]}" if self._children[name] > 1 else ""
        return Session(f"{self.prefix}{_shorten(name)}{again}/", self.effects, self.streams, self._make, self._restored)

    @contextmanager
    def entered(self) -> Iterator["Session"]:
        token = _SESSION.set(self)
        try:
            yield self
        finally:
            _SESSION.reset(token)

    async def keyed(self, key: str, call: jalon.Call[T]) -> T:
        return typing.cast(T, await self._make(self.prefix + _shorten(key), call))

    def attempts(self) -> Iterator["Session"]:
        """Copies for code that runs more than once. A call that an earlier one made gives its outcome again."""
        outcomes: dict[tuple[str, int], asyncio.Future[Any]] = {}

        async def make(counts: Counter[str], key: str, call: jalon.Call[Any]) -> Any:
            counts[key] += 1
            if earlier := outcomes.get((key, counts[key])):
                call.close()
                if isinstance(outcome := await asyncio.shield(earlier), Exception):
                    raise outcome
                return copy.deepcopy(outcome)
            made = outcomes[key, counts[key]] = asyncio.get_running_loop().create_future()
            outcome = jalon.InvalidInput(f"The call {key} was cancelled before an interrupt, and is not made again.")
            try:
                outcome = copy.deepcopy(result := await self._make(key, call))
            except Exception as error:
                outcome = error
                raise
            finally:
                made.set_result(outcome)
            return result

        while True:
            yield dataclasses.replace(self, _make=functools.partial(make, Counter()), _children=self._children.copy())

    async def run_step(self, key: str, step: jalon.Step[[Any], Any], given: object, body: Body) -> Any:
        """`given` is what a replay must give again, and `step` is from `make_step`."""
        token = _BODY.set(body)
        try:
            return await self.keyed(key, step(given))
        except Exception as error:
            _errors.restore(error)
            raise
        finally:
            _BODY.reset(token)

    async def run_tool(self, step: jalon.Step[[Any], Any], arguments: object, body: Body, *contexts: object) -> Any:
        """`contexts` are what the framework gives to all the tools of a run, and this one may change."""
        has_run = False

        async def followed() -> object:
            nonlocal has_run
            has_run, before = True, list(map(_context_changes.snapshot, contexts))
            result = await body()
            changes = list(map(_context_changes.since, before, contexts))
            return {_CHANGES: changes, "result": result} if any(changes) or _has_changes(result) else result

        result = await self.run_step(step.name, step, arguments, followed)
        if not _has_changes(result):
            return result
        if not has_run:
            for context, changes in zip(contexts, result[_CHANGES], strict=False):
                _context_changes.restore(context, changes, self._restored)
        return result["result"]

    async def call_model(
        self,
        agent: str,
        prompt: Sequence[_turns.Message],
        ask: Callable[[], Awaitable[tuple[object, _turns.Reply]]],
        classes: tuple[type, ...] = (),
    ) -> Any:
        """`ask` gives the result to record, which may hold `classes`, and the reply that it stands for."""
        added = _turns.added_by(prompt, is_first=agent not in self.speakers)

        async def body() -> object:
            result, reply = await ask()
            _turns.record(agent, self.prefix, added, reply)
            return result

        said = " | ".join(each["text"][:_EXCERPT_CHARACTERS] for each in added)[:_EXCERPT_CHARACTERS]
        given = f"{said} (prompt {self._digest.of(prompt)})"
        step = make_step("model", "none", "max_provider_calls", classes=classes)
        result = await self.run_step(f"{agent} model", step, given, body)
        self.speakers.add(agent)
        return result

    async def approve(self, key: str, tool: str, arguments: object, **more: object) -> str | None:
        """Ask a person. Return what to tell the model if they deny the call."""
        subject = {"tool": tool, "arguments": arguments} | {name: it for name, it in more.items() if it}
        try:
            await self.keyed(f"approve {tool} {key}", jalon.approve(subject))
        except jalon.Rejected as denial:
            return f"The call was denied: {denial.comment}" if denial.comment else "The call was denied."
        return None


async def _make_call(in_flight: set[str], key: str, call: jalon.Call[T]) -> T:
    # Some servers give one id to all the tool calls of a reply.
    unique, number = key, 1
    while unique in in_flight:
        unique = f"{key} {(number := number + 1)}"
    in_flight.add(unique)
    try:
        return await jalon.keyed(unique, call)
    finally:
        in_flight.discard(unique)


def _has_changes(result: object) -> bool:
    return isinstance(result, dict) and _CHANGES in result


def _shorten(part: str) -> str:
    return part if len(part) <= _LONGEST_KEY_PART else f"{part[:40]}… {_turns.digest(part.encode(errors='replace'))}"


@functools.lru_cache(maxsize=4096)
def make_step(
    name: str, effect: Any, counts_toward: Any = None, schema: bytes = b"{}", classes: tuple[type, ...] = ()
) -> jalon.Step[[Any], Any]:
    """A step that runs the body which its caller has set. A result that a person gives for it must fit `schema`."""

    async def call(arguments: Any) -> Any:
        try:
            return await _BODY.get()()
        except Exception as error:
            _errors.make_storable(error)
            raise

    fits = msgspec.Meta(extra_json_schema=msgspec.json.decode(schema))
    call.__annotations__["return"] = Annotated[(Any, fits, *classes)] if classes or schema != b"{}" else Any
    return jalon.step(name=name, effect=effect, raises=[Exception], counts_toward=counts_toward)(call)


@functools.lru_cache(maxsize=4096)
def result_type(function: Callable[..., Any] | None) -> pydantic.TypeAdapter[Any] | None:
    """None if the function's result has no annotation that pydantic can read."""
    try:
        annotation = typing.get_type_hints(function, include_extras=True)["return"]
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(annotation)
        adapter.json_schema()
    except (LookupError, NameError, TypeError, pydantic.PydanticUserError):
        return None
    return adapter


@functools.lru_cache(maxsize=4096)
def result_schema(function: Callable[..., Any] | None) -> bytes:
    adapter = result_type(function)
    return msgspec.json.encode(adapter.json_schema() if adapter else {})


def is_outcome(result: object) -> typing.TypeGuard[dict[str, Any]]:
    return isinstance(result, dict) and OUTCOME in result


def as_coroutine_function(step: jalon.Step[..., Any], key: str) -> Callable[..., Awaitable[Any]]:
    """For a `@jalon.step` that was given as a tool. Where nothing is recorded, its plain function is called."""

    @functools.wraps(step.fn)
    async def call(*args: Any, **kwargs: Any) -> Any:
        if session := current_session():
            return await session.keyed(key, step(*args, **kwargs))
        result = step.fn(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    return call

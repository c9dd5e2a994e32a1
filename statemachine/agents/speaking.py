"""Calls to a model, as steps. They take no message as an argument: a replay gathers the messages again."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Final

from msgspec import Struct
from msgspec.structs import replace

from jalon.providers.models.errors import ContextTooLong, ModelError
from jalon.providers.models.messages import Message, Reply, ToolDefinition
from jalon.specs.endpoint import protocol_of
from jalon.specs.model_options import Options
from jalon.statemachine import models
from jalon.statemachine.agents.digests import estimate_tokens
from jalon.statemachine.agents.facts import Facts
from jalon.statemachine.agents.role import Role
from jalon.statemachine.core.frontend import Retry, Step

MODEL_CALLS: Final = "max_provider_calls"
# The step whose replies are the agent's own.
OWN_VOICE: Final = "model"
DEFAULT_WINDOW: Final = 128_000
_FEWEST_CHARACTERS: Final = 500


class Chosen(Struct, frozen=True, omit_defaults=True):
    """`window` is its context, in tokens. `options` are fields of `protocol`, and go into each such request."""

    name: str
    window: int
    options: Options = {}
    protocol: str | None = None


async def _choose(name: str | None, windows: dict[str, int]) -> Chosen:
    chosen, told = await models.choose(name)
    known = "scripted" if chosen.startswith(models.SCRIPTED) else chosen.casefold()
    piece = max((piece for piece in windows if piece.casefold() in known), key=len, default=None)
    return Chosen(chosen, (told if piece is None else windows[piece]) or DEFAULT_WINDOW)


async def choose_model(name: str | None, role: Role, options: Options) -> Chosen:
    """`options` are added to those of the settings and of the agent's header."""
    setup = role.setup
    retries = models.step_options(setup.project.read_settings)["retries"]
    chosen: Chosen = await Step(_choose, effect="none", retries=retries, name="choose model")(
        name, setup.context_windows
    )
    # By the name that was asked for, since a change of model may have put another in its place.
    protocol = protocol_of(name)
    settings = setup.model_options if protocol == protocol_of(setup.model) else {}
    return replace(chosen, options=settings | role.agent.model_options | options, protocol=protocol)


async def model_of(role: Role, parents: Chosen) -> Chosen:
    """A sub-agent's: its own if it names one, unless the replies are scripted."""
    own = models.anchored(role.agent.model, role.setup.project.working_directory)
    if not own or parents.name.startswith(models.SCRIPTED):
        return replace(parents, options=parents.options | role.agent.model_options)
    return await choose_model(own, role, {})


class Speaker:
    """One launch of an agent, and the judges that use its model. `replies` counts those of each voice.

    `model` is as it was recorded, and `in_use` follows a change of model, so only steps may depend on that.
    """

    def __init__(self, role: Role, model: Chosen, facts: Facts, replies: Mapping[str, int] | None = None) -> None:
        self._agent, self._setup, self._facts = role.agent.name, role.setup, facts
        self.model = self.in_use = model
        self.replies = Counter(replies)

    async def take_turn(
        self, voice: str, get_reply: Callable[[], Awaitable[Reply]], retry: Retry | None = None
    ) -> Reply:
        async def call_model(turn: int) -> Reply:
            return await get_reply()

        options: dict[str, Any] = models.step_options(self._setup.project.read_settings) | (
            {"retries": retry} if retry else {}
        )
        ask: Step[[int], Reply] = Step(
            call_model, effect="none", name=voice, counts_toward=MODEL_CALLS, tokens=_tokens, **options
        )
        reply = await ask(self.replies[voice] + 1)
        self.replies[voice] += 1
        # A reply of format 1 has neither, so nothing more is recorded after it.
        if reply.model:
            await self._facts.note(model=reply.model)
            await self._facts.warn(reply.warning)
        return reply

    async def send(self, voice: str, messages: Sequence[Message], tools: Sequence[ToolDefinition] = ()) -> Reply:
        """One attempt, from inside a turn."""
        if models.changed_model():
            was, self.in_use = self.in_use, await _choose(None, self._setup.context_windows)
            # Some servers would cut it without a word.
            if self.in_use.window < min(was.window, estimate_tokens(messages)):
                raise ContextTooLong(f"The conversation is too long for {self.in_use.name}. Use a larger model.")
        options = self.model.options if protocol_of(self.in_use.name) == self.model.protocol else {}
        agent, turn = self._agent if voice == OWN_VOICE else f"{self._agent}:{voice}", self.replies[voice]
        return await models.send(self.in_use.name, options, messages, agent=agent, tools=tools, turn=turn)

    async def consult(self, voice: str, charge: str, brief: Callable[[int], str], retry: Retry | None = None) -> str:
        """One reply, with no tools. `brief` is given the characters that it may use, fewer if they were too many."""

        async def get_reply() -> Reply:
            # About half of the window, at four characters a token.
            room = 2 * self.in_use.window
            while True:
                text = brief(room)
                try:
                    return await self.send(voice, [Message("system", charge), Message("user", text)])
                except ContextTooLong:
                    room = min(room, len(text)) // 2
                    if room < _FEWEST_CHARACTERS:
                        raise

        return (await self.take_turn(voice, get_reply, retry)).text


def _tokens(outcome: Reply | BaseException) -> int:
    return outcome.usage.total_tokens if isinstance(outcome, Reply | ModelError) else 0

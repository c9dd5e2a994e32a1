"""Calls to a model, as steps. They take no message as an argument: a replay gathers the messages again."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Final

from msgspec import Struct

from jalon.providers.models.errors import ContextTooLong, ModelError
from jalon.providers.models.messages import Message, Reply, ToolDefinition
from jalon.statemachine.agents.role import Role
from jalon.statemachine.connections import MODEL_RETRY, SCRIPTED, anchored, model_client, model_limiters
from jalon.statemachine.core.frontend import Retry, Step, step

MODEL_CALLS: Final = "max_provider_calls"
# The step whose replies are the agent's own.
OWN_VOICE: Final = "model"
DEFAULT_WINDOW: Final = 128_000
_FEWEST_CHARACTERS: Final = 500


class Chosen(Struct, frozen=True):
    """`window` is its context, in tokens."""

    name: str
    window: int


@step(effect="none", retries=MODEL_RETRY, name="choose model")
async def choose_model(name: str | None, windows: dict[str, int]) -> Chosen:
    client = model_client(name)
    chosen = await client.choose(name)
    piece = max((piece for piece in windows if piece.casefold() in chosen.casefold()), key=len, default=None)
    window = client.context_window(chosen) if piece is None else windows[piece]
    return Chosen(name if name and name.startswith(SCRIPTED) else chosen, window or DEFAULT_WINDOW)


async def model_of(role: Role, parents: Chosen) -> Chosen:
    """A sub-agent's: its own if it names one, unless the replies are scripted."""
    own = anchored(role.agent.model, role.setup.project.working_directory)
    if not own or parents.name.startswith(SCRIPTED):
        return parents
    return await choose_model(own, role.setup.context_windows)


class Speaker:
    """One launch of an agent, and the judges that use its model. `replies` counts those of each voice."""

    def __init__(self, role: Role, model: Chosen, replies: Mapping[str, int] | None = None) -> None:
        self._agent, self._project = role.agent.name, role.setup.project
        self.model = model
        self.replies = Counter(replies)

    async def take_turn(
        self, voice: str, get_reply: Callable[[], Awaitable[Reply]], retry: Retry = MODEL_RETRY
    ) -> Reply:
        async def call_model(turn: int) -> Reply:
            return await get_reply()

        ask: Step[[int], Reply] = Step(
            call_model,
            effect="none",
            retries=retry,
            name=voice,
            limiter=model_limiters(self._project.read_settings),
            counts_toward=MODEL_CALLS,
            tokens=_tokens,
        )
        reply = await ask(self.replies[voice] + 1)
        self.replies[voice] += 1
        return reply

    async def send(self, voice: str, messages: Sequence[Message], tools: Sequence[ToolDefinition] = ()) -> Reply:
        """One attempt, from inside a turn."""
        client = model_client(self.model.name)
        agent = self._agent if voice == OWN_VOICE else f"{self._agent}:{voice}"
        return await client.reply(
            agent=agent, model=self.model.name, messages=messages, tools=tools, turn=self.replies[voice]
        )

    async def consult(self, voice: str, charge: str, brief: Callable[[int], str], retry: Retry = MODEL_RETRY) -> str:
        """One reply, with no tools. `brief` is given the characters that it may use, fewer if they were too many."""

        async def get_reply() -> Reply:
            # About half of the window, at four characters a token.
            room = 2 * self.model.window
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

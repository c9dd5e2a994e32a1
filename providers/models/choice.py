"""Which of a server's models a name means."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from jalon.providers.models.errors import UnknownModel

NAMES_SHOWN = 20


def choose_model(name: str | None, listed: Sequence[str]) -> str:
    """The exact name, else the first that contains it, and with no name the first model.

    `listed` is empty for a server that keeps no list: a name is then taken as it is.
    """
    wanted = (name or "").strip().removeprefix("litellm:")
    # LiteLLM lists a route such as `openai/*` for models that it can't enumerate.
    routes = [model for model in listed if "*" in model]
    models = [model for model in listed if "*" not in model]
    if not wanted:
        if not models:
            raise UnknownModel("The server lists no model. Name one with --model or DefaultModel.")
        return models[0]
    if not listed or wanted in models:
        return wanted
    folded = wanted.casefold()
    # To Ollama, `llama3` is exactly `llama3:latest`, and not the `llama3.1` that may be listed first.
    same = [model for model in models if model.casefold() in (folded, f"{folded}:latest")]
    routed = [wanted for route in routes if fnmatchcase(wanted, route)]
    containing = [model for model in models if folded in model.casefold()]
    if found := same + containing + routed:
        return found[0]
    shown = ", ".join(listed[:NAMES_SHOWN]) + (", …" if len(listed) > NAMES_SHOWN else "")
    raise UnknownModel(f"No model's name contains {wanted!r}. Name one that the server lists: {shown}.")

"""Why a model gave no answer. Only `Retryable` is worth another attempt as things stand."""

from jalon.providers.models.messages import Usage


class ModelError(Exception):
    """Its message names the cause and the next step. `usage` is what the failed call still cost."""

    usage = Usage()


class Retryable(ModelError):
    """`retry_after` is the wait in seconds that the server asked for, if it asked."""

    # Set by the caller, once it has tried often enough.
    is_last = False

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Unavailable(Retryable):
    """The server is down, overloaded or limiting requests. That costs nothing, so it is worth waiting out."""


class EmptyReply(Retryable):
    """Neither text nor a tool call. Some models repeat this until a new message prompts them."""


class AccessDenied(ModelError):
    """The key is missing, wrong or out of credit."""


class UnknownModel(ModelError):
    pass


class ContextTooLong(ModelError):
    pass


class ReplyTooLong(ModelError):
    """The text stopped at the server's limit on output."""


class RequestRefused(ModelError):
    """The server, its content filter or the model turned the request down."""


class StaleReasoning(RequestRefused):
    """The reasoning that was sent back holds only for the tools or the key that it was made with."""


class InvalidEndpoint(ModelError):
    """The address or the key can't be used as written."""


class ScriptExhausted(ModelError):
    pass

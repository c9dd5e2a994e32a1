"""What a tool gives back to the model."""

from typing import Literal

import msgspec

from jalon.providers.redaction import Secrets
from jalon.providers.text import storable

Effect = Literal["none", "idempotent", "once"]

OUTPUT_CHARS = 30_000


class ToolResult(msgspec.Struct, frozen=True, omit_defaults=True):
    text: str
    is_error: bool = False


def present(text: str, secrets: Secrets, *, is_error: bool = False) -> ToolResult:
    """A result that is redacted, storable and capped. A long text loses its middle, and says so."""
    text = storable(secrets.redact(text))
    if len(text) > OUTPUT_CHARS:
        half = OUTPUT_CHARS // 2
        text = f"{text[:half]}\n[Output cut: {len(text) - OUTPUT_CHARS} characters left out.]\n{text[-half:]}"
    return ToolResult(text, is_error)

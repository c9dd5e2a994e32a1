"""Finding a run's steps, waits and branches by what they were given and how they ended."""

from collections.abc import Sequence
from typing import Final

from msgspec import Raw

from jalon.journal import search
from jalon.journal.format.entries import NULL, RequestOpened
from jalon.statemachine.audit.spans import Span
from jalon.statemachine.core.text import excerpt
from jalon.statemachine.core.views.events import holds_secret

_NOTHING: Final = (NULL, Raw(b"{}"))
_PREVIEW_BYTES: Final = 200


def _given(span: Span) -> Raw:
    return getattr(span.entry, "input", None) or getattr(span.entry, "subject", NULL)


def input_of(span: Span) -> str:
    """The start of its input or its subject, as JSON. Empty if it has none."""
    return "" if (given := _given(span)) in _NOTHING else excerpt(given, _PREVIEW_BYTES)


def find_spans(spans: Sequence[Span], text: str, at: int | None) -> list[Span]:
    """Those with each term in their name, input, outcome, result or error, as these stood at the entry `at`."""
    terms, found = search.terms_of(text), []
    longest = max((word for term in terms for word in term.split()), key=len, default="").encode(errors="replace")
    for span in spans[1:]:
        if span.is_bare:
            # The call itself is found.
            continue
        has_ended = span.end_seq is not None and span.end_seq <= (at or span.end_seq)
        outcome = f"{span.shown_outcome} {span.by} {span.error or ''}" if has_ended else "under way"
        is_secret = isinstance(span.entry, RequestOpened) and holds_secret(span.entry)
        result = span.result if has_ended and span.result != NULL and not is_secret else b""
        parts = (f"{span.name} {outcome}".encode(errors="replace"), _given(span), result)
        data = b" ".join(parts)
        # Folding is what takes the time, and plain text that lacks a word needs none.
        if data.isascii() and longest not in data.lower():
            continue
        folded = search.fold_json(data)
        if all(term in folded for term in terms):
            found.append(span)
    return found

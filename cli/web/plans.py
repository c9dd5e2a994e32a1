"""An agent's plan, from Markdown to HTML in which nothing is active and nothing is hidden."""

from typing import Any, Final

from markdown_it import MarkdownIt
from markupsafe import Markup, escape

from jalon.cli.terminal import safe
from jalon.cli.web.numbers import whole_numbers

_MOST_CHARACTERS: Final = 50_000
# A link would hide its address, and an entity could be an invisible character. Each stays as it was typed.
_MARKDOWN: Final = MarkdownIt("zero", {"breaks": True}).enable(
    ["heading", "list", "blockquote", "code", "fence", "hr", "table", "emphasis", "backticks", "newline"]
)


def _fence(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    """What follows the opening backticks is usually a language's name, but may be anything."""
    info = f'<p class="muted mono">{escape(tokens[at].info)}</p>' if tokens[at].info else ""
    return f"{info}<pre>{whole_numbers(tokens[at].content)}</pre>"


def _plain(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    """With no attribute, since a page allows no inline style."""
    return f"<{tokens[at].tag}>"


def _item(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    """With the number that it was given, since other steps may refer to that."""
    return f'<li value="{int(tokens[at].info)}">' if tokens[at].info else "<li>"


def _text(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    return str(whole_numbers(tokens[at].content))


def _emphasis(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    """With its marks, which may be part of a name such as __init__.py or src/**/a."""
    token = tokens[at]
    if "_" in token.markup:
        return str(token.markup)
    marks = f'<span class="muted">{token.markup}</span>'
    return f"{marks}<{token.tag}>" if token.nesting > 0 else f"</{token.tag}>{marks}"


_RULES: Final = {"fence": _fence, "th_open": _plain, "td_open": _plain, "list_item_open": _item, "text": _text}
for _name, _rule in (_RULES | dict.fromkeys(("em_open", "em_close", "strong_open", "strong_close"), _emphasis)).items():
    _MARKDOWN.add_render_rule(_name, _rule)


def render_plan(plan: object) -> Markup | None:
    """None if it should be shown as it was written: Markdown drops a table's extra cells, and what is nested deep."""
    if not isinstance(plan, str) or len(plan) > _MOST_CHARACTERS:
        return None
    tokens = _MARKDOWN.parse(text := safe(plan))
    kept = "".join(token.info + token.content for token in tokens)
    if sum(map(str.isalnum, kept)) < sum(map(str.isalnum, text)):
        return None
    return Markup(_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {}))

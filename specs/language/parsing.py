"""One line, from its tokens to its tree."""

import functools
from collections.abc import Iterator
from importlib.resources import files
from typing import Final, cast

from lark import Lark, Token, Tree, UnexpectedToken
from lark.parsers.lalr_interactive_parser import InteractiveParser

from jalon.specs.language import advice
from jalon.specs.language.faults import suggest
from jalon.specs.language.tokens import Misspelt, tokens_of

# What a line may be, and how to tell someone who wrote something else.
RULES: Final = {
    "declaration": "a declaration",
    "limit": "a limit, such as `max_steps as 100`",
    "member": "a member, in lower case",
    "field": "a field, such as `name is Text`",
    "constraints": "a constraint or a default",
    "clause": "a clause",
    "recovery": "`fallback` or `stop`",
    "trigger_clause": "a trigger's clause",
    "statement": "a statement",
    "case": "`case`",
    "option": "an option, such as `with` or `into`",
}

_WORDS: Final = ("LOWER", "UPPER")
_INFIXES: Final = frozenset({"and", "or", "if", "for", "in", "as"})
_OPERATORS: Final = frozenset({"or", "and", "==", "!=", "<=", ">=", "++", "//", *"<>+-*/%.("})
_NAMES: Final = {
    "LOWER": "a name",
    "UPPER": "a name that starts with a capital",
    "INT": "a whole number",
    "FLOAT": "a decimal number",
    "TEXT": "Text in double quotes",
    "$END": "the end of the line",
}


class Node(Tree[Token]):
    """It keeps all its tokens, to be located. Those that mean something are wrapped, and so among its `parts`."""

    @property
    def parts(self) -> "list[Node]":
        return [child for child in self.children if isinstance(child, Node)]

    @property
    def text(self) -> str:
        """Of a word, a dotted name or a literal."""
        return "".join([child.text if isinstance(child, Node) else str(child) for child in self.children])

    @property
    def span(self) -> tuple[int, int, int]:
        first, last = self._edge(0), self._edge(-1)
        return first.line or 1, first.start_pos or 0, last.end_pos or 0

    def _edge(self, side: int) -> Token:
        child = self.children[side]
        while isinstance(child, Tree):
            child = child.children[side]
        return child

    def walk(self) -> "Iterator[Node]":
        nodes = [self]
        for node in nodes:
            nodes += node.parts
            yield node


@functools.cache
def _grammar() -> tuple[Lark, dict[str, str]]:
    """With the terminal of each keyword and sign."""
    source = files("jalon.specs.language").joinpath("grammar.lark").read_text(encoding="utf-8")
    lark = Lark(source, parser="lalr", lexer="basic", start=list(RULES), keep_all_tokens=True, tree_class=Node)
    return lark, {terminal.pattern.value: terminal.name for terminal in lark.terminals}


def parse_line(line: str, number: int, rule: str, *, explain: bool) -> Node:
    """Raises Misspelt. Finding what to say takes far longer than parsing."""
    tokens = tokens_of(line, number)
    end = tokens[-1].end_pos or 0
    tokens.append(Token("$END", "", end, number, end_pos=end + 1))
    lark, terminals = _grammar()
    parser = lark.parse_interactive("", start=rule)
    for index, token in enumerate(tokens):
        if token.type == "SIGN" or (
            token.type in _WORDS and terminals.get(token) in _choices(parser) and _is_keyword(tokens, index)
        ):
            token.type = terminals[token]
        try:
            tree = parser.feed_token(token)
        except UnexpectedToken:
            raise _explain(tokens, index, rule) if explain else Misspelt(0, 0, "", "") from None
    return cast(Node, tree)


def _choices(parser: InteractiveParser) -> dict[str, object]:
    return cast(dict[str, object], parser.choices())  # type: ignore[no-untyped-call]


def _is_keyword(tokens: list[Token], index: int) -> bool:
    """Three keywords stand where a name could, and what follows tells which is meant."""
    word, following = tokens[index], tokens[index + 1]
    if word == "record":
        return following.type == "UPPER"
    if word not in ("copy", "present"):
        return True
    if following.type in _WORDS and following in _INFIXES:
        return tokens[index + 2] in ("{", ".", "as")
    return following.type in _WORDS or (following.type == "SIGN" and following == "(")


def _explain(tokens: list[Token], index: int, rule: str) -> Misspelt:
    lark, terminals = _grammar()
    token = tokens[index]
    # The failed parser has already reduced, and so forgotten some of what it could have taken.
    parser = lark.parse_interactive("", start=rule)
    for before in tokens[:index]:
        parser.feed_token(before)
    accepted = set(_choices(parser)) if index > 200 else _accepted(parser)
    keywords = sorted(word for word, name in terminals.items() if name in accepted)
    choices = {*keywords, *accepted.difference(terminals.values())}
    found = {"$END": "the end of the line", "TEXT": "Text", "OPEN_TEMPLATE": "a template"}.get(token.type, f"`{token}`")
    if "OPEN_TEMPLATE" in accepted:
        wanted, keywords = "a value", []
    else:
        keywords = [word for word in keywords if "or" not in keywords or word not in _OPERATORS]
        names = [name for kind, name in _NAMES.items() if kind in accepted]
        names = [name for name in names if "LOWER" not in accepted or name != _NAMES["UPPER"]]
        *others, last = [*(f"`{word}`" for word in keywords), *names] or ["an operator"]
        wanted = f"{', '.join(others)} or {last}" if others else last
    if not index:
        hint = advice.for_first_word(tokens, rule) or _misplaced(token, rule)
        hint = hint or suggest(token, keywords, f"This line must start with {wanted}.")
        wanted = RULES[rule]
    else:
        form = None if wanted == "a value" else advice.form_of(tokens, index, rule)
        hint = advice.for_habit(tokens, index, rule, choices)
        hint = hint or suggest(token, keywords, form or _plainly(token, wanted))
    return Misspelt(token.start_pos or 0, token.end_pos or 0, f"Expected {wanted}, and found {found}.", hint)


def _accepted(parser: InteractiveParser) -> set[str]:
    return cast(set[str], parser.accepts())  # type: ignore[no-untyped-call]


def _plainly(token: Token, wanted: str) -> str:
    if token.type == "$END":
        return f"Add {wanted} on this line: a line can't go on to the next one."
    return "Remove it, or start a new line." if wanted == _NAMES["$END"] else f"Write {wanted} here."


def _misplaced(token: Token, rule: str) -> str | None:
    lark, terminals = _grammar()
    homes = {
        "declaration": "starts a declaration. Remove the spaces before it",
        "clause": "is a clause. Indent it by four spaces, under a function, tool, agent, strategy or skill",
        "statement": "is a statement. Put it under `do`, and in line with the other statements of its block",
        "option": "belongs to the statement above. Indent it four spaces more than that statement",
        "case": "belongs to a `match`. Indent it four spaces more than the `match`",
    }
    for home, where in homes.items():
        if home != rule and terminals.get(token) in _choices(lark.parse_interactive("", start=home)):
            return f"`{token}` {where}."
    return None

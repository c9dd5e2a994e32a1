"""The words, numbers, texts and signs of one line."""

import re
import unicodedata
from typing import Final

import msgspec
from lark import Token

from jalon.specs.language.faults import MAX_LEVELS

MAX_TOKENS: Final = 100_000
# Web pages and word processors leave non-breaking spaces, which nobody can tell from the others.
SPACES: Final = " \t\xa0\u202f"

_TOKEN: Final = re.compile(
    rf"""[{SPACES}]*+(?:
        (?P<END>\#|\Z) | (?P<OPEN_TEMPLATE>f") | (?P<UPPER>[A-Z]\w*) | (?P<LOWER>[a-z_]\w*)
        | (?P<FLOAT>\d+(?:\.\d+(?:[eE][+-]?\d+)?|[eE][+-]?\d+)) | (?P<INT>\d+)
        | (?P<TEXT>"(?:[^"\\]|\\.)*+") | (?P<ESCAPED_TEXT>\\"(?:[^"\\]|\\\\\\.|\\[^"])*+\\")
        | (?P<SIGN>\+\+|//|\.\.|[=!<>]=|[-+*/%<>=.,()\[\]{{}}]) | (?P<OTHER>.)
    )""",
    re.VERBOSE | re.ASCII,
)
_PIECE: Final = re.compile(r'(?:[^"\\{}]|\\.|\{\{|\}\})*+')
_CURLY: Final = "\u201c\u201d\u201e\xab\xbb\u2018\u2019"
_ADVICE: Final = {
    ":": "Remove it: a block needs no colon. A field's type follows `is`, and any other type or value follows `as`.",
    "?": "Remove it. A type whose value may be absent is written `Optional of Text`, say.",
    "`": "Remove it. Text goes between double quotes, and a source holds no Markdown fence.",
    ";": "Remove it, and write one statement a line.",
    "!": "Write `not`.",
    "&": "Write `and`.",
    "|": "Write `or`.",
    "\\": "Remove it: a line can't go on to the next one.",
} | dict.fromkeys(f"'{_CURLY}", 'Put Text between straight double quotes: "like this".')


class Misspelt(Exception):
    """A line can't be read, because of its characters from `start` to `end`."""

    def __init__(self, start: int, end: int, message: str, hint: str, code: str = "AstError") -> None:
        self.start, self.end, self.message, self.hint, self.code = start, end, message, hint, code


def tokens_of(line: str, number: int) -> list[Token]:
    """A Text's token holds its decoded value. A sign's type is SIGN until the parser names it."""
    tokens: list[Token] = []
    # The brackets that are open, with `f` for a template's hole.
    opened: list[str] = []
    at = 0

    def add(kind: str, value: str, start: int, end: int) -> None:
        tokens.append(Token(kind, value, start, number, end_pos=end))

    def read_piece(start: int) -> int:
        end = piece.end() if (piece := _PIECE.match(line, start)) else start
        if end > start:
            add("PIECE", _decoded(f'"{line[start:end].replace("{{", "{").replace("}}", "}")}"', start, end), start, end)
        if (closer := line[end : end + 1]) == "}":
            raise Misspelt(end, end + 1, "This `}` closes nothing.", "Write `}}` for a brace in a template.")
        if closer not in ('"', "{"):
            raise Misspelt(start - 1, len(line), "This template never ends.", 'Close it with `"` on the same line.')
        if closer == "{":
            opened.append("f")
        add("SIGN" if closer == "{" else "CLOSE_TEMPLATE", closer, end, end + 1)
        return end + 1

    while (found := _TOKEN.match(line, at)) and (kind := found.lastgroup) and kind != "END":
        value, (start, at) = found[kind], found.span(kind)
        if kind == "OTHER" or (kind == "ESCAPED_TEXT" and "f" not in opened):
            raise _stray(line, start, in_template="f" in opened)
        if not tokens and line.startswith(("//", "/*", "--"), start):
            raise Misspelt(start, start + 2, "This is not how a comment starts.", "Write `#`.")
        if kind == "ESCAPED_TEXT":
            kind, value = "TEXT", _decoded(f'"{value}"', start, at)
        add(kind, _decoded(value, start, at) if kind == "TEXT" else value, start, at)
        if kind == "SIGN" and value in "([{":
            opened.append(value)
        elif kind == "OPEN_TEMPLATE" or (kind == "SIGN" and value in ")]}" and opened and opened.pop() == "f"):
            at = read_piece(at)
        if len(opened) > MAX_LEVELS:
            message = f"This expression is nested more than {MAX_LEVELS} levels deep, which is the limit."
            raise Misspelt(start, at, message, "Name an inner part with `bind`.", "NestingTooDeep")
        if len(tokens) > MAX_TOKENS:
            message = f"This line has more than {MAX_TOKENS:,} words and signs, which is the limit."
            raise Misspelt(start, at, message, "Split it with `bind`.", "LineTooLong")
    return tokens


def _decoded(quoted: str, start: int, end: int) -> str:
    try:
        return msgspec.json.decode(quoted, type=str)
    except msgspec.DecodeError:
        hint = r"The escapes are \" \\ \/ \n \r \t \b \f and \uXXXX. Write \\ for a backslash, and \t for a tab."
        raise Misspelt(start, end, "This Text holds a wrong escape or a control character.", hint) from None


def _stray(line: str, at: int, *, in_template: bool) -> Misspelt:
    character = line[at]
    if character == '"' and in_template:
        return Misspelt(at, at + 1, "A `{` of this template is still open.", "Close it, or write `{{` for a brace.")
    if character == '"':
        return Misspelt(at, len(line), "This Text never ends.", 'Close it with a straight `"` on the same line.')
    name = f"U+{ord(character):04X} {unicodedata.name(character, 'a control character')}"
    shown = f"`{character}`" if character.isascii() and character.isprintable() else name
    if character == "`":
        shown = "A backquote"
    if character in _CURLY:
        shown = f"The curly quote `{character}`"
    otherwise = "Names hold only ASCII letters, digits and `_`." if character.isalnum() else "Remove it."
    return Misspelt(at, at + 1, f"{shown} has no meaning here.", _ADVICE.get(character, otherwise))

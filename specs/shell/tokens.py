"""Words and here-documents from tree-sitter's nodes, each checked against the text as bash would read it."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from jalon.specs.shell.line import Line, Word, quoted, unknown

if TYPE_CHECKING:
    from tree_sitter import Node

_BARE = re.compile(r"""(?:[^ \t\r\n'"`$\\;&|<>()]|\\[^\n])++""")
_IN_DOUBLE_QUOTES = re.compile(r"""(?:[^"`$\\]|\\.|\$(?![\w{(\[@*#?$!\\-]))*+""", re.DOTALL)
_ANSI_C = re.compile(r"\$'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_ANSI_C_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{1,4})|([0-7]{1,3})|(.))", re.DOTALL)
_PLAIN_VARIABLE = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!-])|\$\{(\w+)\}", re.ASCII)
_DELIMITER = re.compile(r"""(['"]?)([\w.-]+)\1|\\([\w.-]+)""")
_BARE_TYPES = ("word", "number", "variable_name", "=", "+=", "==", "export")
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")


class Tokens:
    def __init__(
        self, source: bytes, line: Line, substitute: Callable[["Node"], str], doubt: Callable[["Node"], None]
    ) -> None:
        self._source = source
        self._line = line
        self._substitute = substitute
        self._doubt = doubt

    def between(self, start: int, end: int | None) -> str:
        return self._source[start:end].decode(errors="replace")

    def text(self, node: "Node") -> str:
        return self.between(node.start_byte, node.end_byte)

    def expect(self, holds: object) -> None:
        """Where tree-sitter is known to part from bash without reporting an error."""
        if not holds:
            self._line.is_garbled = True

    def word(self, node: "Node") -> Word:
        source = self.text(node)
        self.expect(not source.startswith("#"))
        return Word(self._shape(node), source)

    def _shape(self, node: "Node") -> str:
        text = self.text(node)
        if node.type in _BARE_TYPES and not node.children:
            self.expect(_BARE.fullmatch(text))
            return re.sub(r"\\(.)", lambda match: quoted(match[1]), text)
        match node.type:
            case "concatenation" | "command_name" | "variable_assignment":
                self.expect("".join(map(self.text, node.children)) == text)
                return "".join(map(self._shape, node.children))
            case "raw_string":
                self.expect(text.count("'") == 2)
                return quoted(text[1:-1])
            case "string":
                return self._double_quoted(node)
            case "ansi_c_string":
                self.expect(_ANSI_C.fullmatch(text))
                self._line.is_understood = False
                return quoted(_ANSI_C_ESCAPE.sub(_unescape, text[2:-1]))
            case "simple_expansion" | "expansion" if plain := _PLAIN_VARIABLE.fullmatch(text.lstrip()):
                return unknown(plain[1] or plain[2] if (plain[1] or plain[2]).isidentifier() else "_")
            case "command_substitution" | "process_substitution":
                return self._substitute(node)
            case "brace_expression" if re.fullmatch(r"\{\d+\.\.\d+\}", text):
                return text
            case "$":
                self.expect(self.between(node.end_byte, node.end_byte + 1) in ("", " ", "\n"))
                return "$"
        # The word may have run on into the next command.
        self.expect(node.type in ("expansion", "arithmetic_expansion", "array"))
        self._doubt(node)
        return unknown()

    def _double_quoted(self, node: "Node") -> str:
        shape, position = "", node.start_byte + 1
        for child in node.children:
            if child.type in _EXPANSIONS:
                text = self.text(child)
                blanks = text[: len(text) - len(text.lstrip())]  # The node takes in the blanks before it.
                shape += self._quoted_text(position, child.start_byte) + blanks + self._shape(child)
                position = child.end_byte
        self.expect(self.text(node)[0] == self.text(node)[-1] == '"')
        return shape + self._quoted_text(position, node.end_byte - 1)

    def _quoted_text(self, start: int, end: int) -> str:
        text = self.between(start, end)
        self.expect(_IN_DOUBLE_QUOTES.fullmatch(text))
        # Before an expansion, a `$` would make it another one.
        self.expect(self.between(end, end + 1) == '"' or not re.search(r"(?<!\\)(\\\\)*\$$", text[-64:]))
        return quoted(re.sub(r'\\([$`"\\])|\\\n', r"\1", text))

    def here_document(self, node: "Node", head: list["Node"]) -> tuple[str, bool]:
        """Its body, and whether that is plain text. `head` is what stands on its first line."""
        start = next((self.text(child) for child in head if child.type == "heredoc_start"), "")
        delimiter = _DELIMITER.fullmatch(start)
        rest_of_line, *lines = self.between(head[-1].end_byte, node.end_byte).split("\n")
        if not delimiter or not lines:
            self.expect(False)
            return "", False
        name = delimiter[2] or delimiter[3]
        *body, last = lines
        self.expect("\n" not in self.between(node.start_byte, head[-1].end_byte))
        self.expect(not rest_of_line.strip(" \t"))
        self.expect((last.lstrip("\t") if any(child.type == "<<-" for child in head) else last) == name)
        self.expect(self.between(node.end_byte, node.end_byte + 1) in ("", "\n"))
        # Inside a substitution, bash also ends the text at a line such as `EOF)`.
        self.expect(not any(line.lstrip().startswith(name) for line in body))
        text = "\n".join(body)
        if start != name:
            return text, True
        self.expect("\\\n" not in text + "\n")
        return text, not re.search(r"[`$\\]", text)


def _unescape(match: re.Match[str]) -> str:
    if character := match[4]:
        return {"n": "\n", "t": "\t"}.get(character, character)
    code = int(match[3], 8) if match[3] else int(match[1] or match[2], 16)
    return chr(code) if 0 < code < 0xD800 else " "

"""A shell line's commands and redirects, and the directories that each may run in.

tree-sitter-bash skips some text and swallows some commands without reporting an error. So only the node types
named here count as understood, and the text between nodes is checked too.
"""

import re
from collections.abc import Sequence
from functools import cache
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING

from jalon.specs.shell.guess import KEYWORDS, guess_commands, guess_redirects
from jalon.specs.shell.line import (
    ANY_WORD,
    RESERVED_CHARACTERS,
    Command,
    Line,
    Redirect,
    Route,
    Word,
    Words,
    expand_braces,
    quoted,
    unknown,
)
from jalon.specs.shell.tokens import Tokens
from jalon.specs.shell.wrappers import layers

if TYPE_CHECKING:
    from tree_sitter import Language, Node

MAX_ROUTES = 16
START: frozenset[Route] = frozenset({()})

_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_SIMPLE = ("command", "variable_assignment", "variable_assignments")
_BLOCKS = ("program", "compound_statement", "do_group", "if_statement", "elif_clause", "else_clause")
_PUNCTUATION = KEYWORDS | {";", "&", "(", ")", "$(", "<(", ">(", "`"}
_OPERATORS = ("&&", "||", "|", "|&", ";")
_WRITING = (">", ">>", ">|", "&>", "&>>", ">&")
_WORD_END = re.compile(rb"(?:\\\n)*(?:[ \t\n;&|)]|[<>](?!\()|\Z)")


@cache
def _bash() -> "Language":
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Language(tree_sitter_bash.language())


def parse_line(text: str, routes: frozenset[Route] = START) -> Line:
    """Never fails: what can't be read is guessed at, and the line says so."""
    return _Reader(text, routes).read()


def guess_line(text: str, routes: frozenset[Route]) -> Line:
    """For text that isn't a script, though a shell may be given parts of it."""
    reader = _Reader("", routes)
    reader.guess(text)
    return reader.line


class _Reader:
    def __init__(self, text: str, routes: frozenset[Route]) -> None:
        self._text = RESERVED_CHARACTERS.sub("", text)
        self._source = self._text.encode(errors="replace")
        self.line = Line(is_garbled=self._text != text)
        self._tokens = Tokens(self._source, self.line, self._substitute, self._doubt)
        self._expect = self._tokens.expect
        # A `cd` can fail or be skipped. Only after `&&` is the shell known to be `_here`.
        self._here = self._anywhere = routes
        self._loops = 0
        self._closing_backtick = -1
        self._is_guessing = False

    def read(self) -> Line:
        from tree_sitter import Parser

        root = Parser(_bash()).parse(self._source).root_node
        outside = self._source[: root.start_byte] + self._source[root.end_byte :]
        self._expect(not root.has_error and not outside.strip(b" \t\n"))
        try:
            self._statement(root)
        except RecursionError:
            self._expect(False)
        if self.line.is_garbled:
            self.guess(self._text)
        return self.line

    def guess(self, text: str) -> None:
        self.line.is_understood = False
        for words in guess_commands(text):
            self._here = self._anywhere
            self._add([part for word in words for part in expand_braces(word)], is_guess=True)
        self._here = self._anywhere
        self.line.redirects += [Redirect(*found, self._anywhere) for found in guess_redirects(text)]

    def _doubt(self, node: "Node") -> None:
        """Syntax that we don't know: the commands that tree-sitter sees in it count, and so do guesses."""
        was_guessing, self._is_guessing = self._is_guessing, True
        if not was_guessing:
            self.guess(self._tokens.text(node))
        for child in node.named_children:
            self._statement(child)
            self._here = self._anywhere
        self._is_guessing = was_guessing

    def _gap(self, left: "Node", right: "Node") -> str:
        return self._tokens.between(left.end_byte, right.start_byte).replace("\\\n", "")

    def _follows_lost_dash(self, node: "Node") -> bool:
        """tree-sitter drops the `-` of `git commit -F - <<EOF`."""
        before = node.prev_sibling if node.type == "heredoc_redirect" else None
        return before is not None and bool(re.fullmatch(r" +- +", self._gap(before, node)))

    def _check_gaps(self, nodes: Sequence["Node"], blanks: str) -> None:
        for left, right in pairwise(nodes):
            gap = self._gap(left, right)
            self._expect(not gap.strip(blanks) or self._follows_lost_dash(right))
            touches = left.end_byte == right.start_byte
            self._expect(gap or left.type in _OPERATORS or (touches and right.type != "comment"))

    def _statement(self, node: "Node", redirects: Sequence["Node"] = (), *, piped: bool = False) -> None:
        children = node.children
        if node.type in _SIMPLE or (node.type == "declaration_command" and children[0].type == "export"):
            self._command([node] if node.type == "variable_assignment" else children, redirects, piped)
        elif node.type == "redirected_statement":
            self._check_gaps(children, " \t")
            if children[0].type in _REDIRECTS:
                self._command(children, redirects, piped)
            else:
                self._statement(children[0], [*children[1:], *redirects], piped=piped)
        elif node.type in ("list", "pipeline", "negated_command"):
            self._chain(children, redirects, piped)
        else:
            words, _, after = self._redirect_all(redirects)
            self._expect(not words)
            self._compound(node)
            self._chain(after, (), piped=False)

    def _compound(self, node: "Node") -> None:
        if node.type in _BLOCKS:
            self._block(node.children)
        elif node.type == "subshell":
            self._subshell(node)
        elif node.type in ("while_statement", "for_statement"):
            self._loops += 1
            self._block(node.children if node.type == "while_statement" else self._enter_for(node))
            self._loops -= 1
        else:
            self._doubt(node)

    def _enter_for(self, node: "Node") -> list["Node"]:
        self._check_gaps(node.children, " \t\n")
        self._expect(all(child.type != "comment" for child in node.children))
        variable = self._tokens.text(node.children[1])
        for value in [*map(self._tokens.word, node.children_by_field_name("value"))] or [ANY_WORD]:
            self._add([Word(f"{variable}={value.shape}", f"{variable}={value.source}")])
        if node.children[0].type != "for":
            self.line.is_understood = False
        return node.children[-1:]

    def _block(self, nodes: Sequence["Node"]) -> None:
        self._check_gaps(nodes, " \t\n")
        for left, right in pairwise(nodes):
            if left.is_named and right.is_named and right.type not in ("comment", "elif_clause", "else_clause"):
                self._expect("\n" in self._gap(left, right))
        for node in nodes:
            if not node.is_named:
                if node.type not in _PUNCTUATION:
                    self.guess(" ".join(map(self._tokens.text, nodes)))
            elif node.type != "comment":
                self._statement(node)
                self._here = self._anywhere

    def _subshell(self, node: "Node") -> None:
        here, anywhere = self._here, self._anywhere
        self._block(node.children)
        self._here, self._anywhere = here, anywhere

    def _chain(self, nodes: Sequence["Node"], redirects: Sequence["Node"], piped: bool) -> None:
        """tree-sitter hangs the last command's redirects on the whole chain, so they are handed down."""
        self._check_gaps(nodes, " \t\n")
        all_succeed = all(node.is_named or node.type == "&&" for node in nodes)
        here = self._here
        for node in nodes:
            if not node.is_named:
                piped = node.type in ("|", "|&")
                if not all_succeed:
                    stays = piped and here == self._here and node is not nodes[0]
                    self._here = here if stays else self._anywhere
            elif node.type != "comment":
                self._statement(node, redirects if node is nodes[-1] else (), piped=piped)
        if not all_succeed and self._here != here:
            self._here = self._anywhere

    def _command(self, nodes: Sequence["Node"], redirects: Sequence["Node"], piped: bool) -> None:
        self._check_gaps(nodes, " \t")
        words, stdin, after = self._redirect_all([*nodes, *redirects])
        has_input = any(re.match(r"\d*<", self._tokens.text(node)) for node in [*nodes, *redirects])
        self._add(words, reads_pipe=piped and not has_input, stdin=stdin)
        if piped and self.line.commands[-1].routes != self._here:
            self._here = self._anywhere
        self._chain(after, (), piped=False)

    def _redirect_all(self, nodes: Sequence["Node"]) -> tuple[list[Word], str | None, list["Node"]]:
        """Records the redirects. Gives the words among them, the input, and the rest of a `<<` line."""
        words: list[Word] = []
        stdin, after = None, []
        for node in nodes:
            parts = [child for child in node.children if child.type != "file_descriptor"]
            if node.type not in _REDIRECTS:
                words += self._argument(node)
                continue
            self._expect(re.match(r"\d*[<>]|&>", self._tokens.text(node)))
            if node.type == "heredoc_redirect":
                words += [Word("-", "-")] if self._follows_lost_dash(node) else []
                stdin, rest = self._here_document(node)
                own = list(takewhile(lambda part: part.is_named and part.type != "pipeline", rest))
                words += self._redirect_all(own)[0]
                after = rest[len(own) :]
                continue
            self._check_gaps(node.children, " \t")
            operator, *operands = parts
            if operands and operator.type not in (">&-", "<&-"):
                target = self._word(operands.pop(0))
                if node.type == "herestring_redirect":
                    stdin = target.text
                elif not (operator.type.endswith("&") and re.fullmatch(r"[0-9]+|-", target.text)):
                    writes = operator.type in _WRITING
                    self.line.redirects += [Redirect(t, writes, self._here) for t in expand_braces(target)]
            # In `git >log push`, tree-sitter takes `push` for a second target.
            words += [word for operand in operands for word in self._argument(operand)]
        return words, stdin, after

    def _here_document(self, node: "Node") -> tuple[str, list["Node"]]:
        head = list(takewhile(lambda part: part.type not in ("heredoc_body", "heredoc_end"), node.children))
        self._check_gaps(head, " \t")
        body, is_plain = self._tokens.here_document(node, head)
        # tree-sitter misses substitutions here, and a `${…}` can hold one.
        if not is_plain and (found := re.search(r"`|\$[(\[]|\$\{(?!\w+\})", body)):
            self.guess(body[found.start() :])
        opening = ("file_descriptor", "<<", "<<-", "heredoc_start", "comment")
        return body, [part for part in head if part.type not in opening]

    def _word(self, node: "Node") -> Word:
        # A word that touches the next one was split where bash wouldn't.
        self._expect(node.end_byte == self._closing_backtick or _WORD_END.match(self._source, node.end_byte))
        return self._tokens.word(node)

    def _argument(self, node: "Node") -> list[Word]:
        word = self._word(node)
        follows = self._source[node.end_byte : node.end_byte + 1]
        self._expect(not (follows in (b"<", b">") and re.fullmatch(r"\d+|\{\w+\}", word.source)))
        return [word] if node.type == "variable_assignment" else expand_braces(word)

    def _substitute(self, node: "Node") -> str:
        text = self._tokens.text(node).lstrip()
        # Between backticks, bash removes a level of backslashes and ends at the first backtick.
        self._expect(not (text.startswith("`") and re.search(r"[`\\]", text[1:-1])))
        self._expect(not text.startswith("$(("))
        commands, redirects = len(self.line.commands), len(self.line.redirects)
        if text.startswith("`"):
            self._closing_backtick = node.end_byte - 1
        self._subshell(node)
        match self.line.commands[commands:]:
            case [Command((), (Word("cat", _),), _, _, str(body))] if (
                len(self.line.redirects) == redirects
                and re.match(r"""\$\(\s*cat\s*<<-?\s*['"\\]""", text)
                and node.parent is not None
                and node.parent.type == "string"
            ):
                # `"$(cat <<'EOF' …)"` is only a way to write a long string.
                self.line.commands.pop()
                return quoted(body)
        return unknown()

    def _add(
        self, found: list[Word], *, reads_pipe: bool = False, stdin: str | None = None, is_guess: bool = False
    ) -> None:
        assignments = tuple(takewhile(lambda word: word.assigns, found))
        words = tuple(found[len(assignments) :])
        self._expect(is_guess or not words or words[0].source not in KEYWORDS)
        self.line.commands.append(Command(assignments, words, self._here, reads_pipe, stdin, is_guess))
        for layer in layers(words):
            if layer[0].text in ("cd", "pushd", "popd", "eval"):
                self._move(_destination(layer), is_certain=layer is words and not is_guess)

    def _move(self, destination: Word, *, is_certain: bool) -> None:
        if self._loops:
            self.line.is_understood = False  # Each turn starts where the last one ended.
        moved = frozenset((*route, destination) for route in self._here)
        if len(self._anywhere | moved) > MAX_ROUTES or any(len(route) > MAX_ROUTES for route in moved):
            moved = frozenset({(ANY_WORD,)})
        self._anywhere |= moved
        self._here = moved if is_certain else self._anywhere


def _destination(words: Words) -> Word:
    operands = [word for word in words[1:] if word.text not in ("-L", "-P", "--")]
    if words[0].text == "cd" and not operands:
        return Word("~", "~")
    if words[0].text in ("cd", "pushd") and len(operands) == 1 and operands[0].text[:1] not in ("-", "+"):
        return operands[0]
    return ANY_WORD

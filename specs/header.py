"""The YAML header of a Markdown file, including the near-YAML that people write there.

Every value is text, a list, a mapping or None: YAML's own types would make `no` false and `12:30` a number.
Only `modelOptions`, which becomes JSON, has JSON's numbers and booleans too.
"""

import json
import re
import textwrap
from collections.abc import Collection
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jalon.specs.text import InvalidFile, read_text

if TYPE_CHECKING:
    import yaml

MAX_HEADER_CHARACTERS = 64_000
MAX_HEADER_VALUES = 10_000
MAX_HEADER_DEPTH = 32

_JSON_LITERAL = re.compile(r"true|false|-?(0|[1-9]\d{0,17})(\.\d+)?(e[+-]?\d{1,2})?", re.IGNORECASE | re.ASCII)
_OPENING = re.compile(r"\s*-{3,}[ \t]*\n")
_CLOSING = re.compile(r"^-{3,}[ \t]*$", re.MULTILINE)
# Other tools' fields. Knowing them keeps them out of a description that runs on.
_FOREIGN = (
    *("allowed-tools", "allowedTools", "argument-hint", "category", "color", "hooks", "mcpServers"),
    *("memory", "tools", "version"),
)
_LIMITS = re.compile(
    r"^[ \t]*(tools|disallowed.?tools|permissions|permission.?mode|max.?turns)[ \t]*:", re.I | re.MULTILINE
)


class NoHeader(InvalidFile):
    """The file doesn't even start like an agent or a skill."""


class Document(NamedTuple):
    fields: dict[str, object]
    unknown: list[str]
    body: str


class _Field(NamedTuple):
    key: str
    value: object
    line: int


class _NotYaml(Exception):
    def __init__(self, problem: str, line: int) -> None:
        self.problem, self.line = problem, line


def read_document(path: Path, known: Collection[str]) -> Document:
    """A header that can't be read raises InvalidFile: taking it for empty would lift the limits in it."""
    text = read_text(path)
    opening = _OPENING.match(text)
    if not opening:
        raise NoHeader(f"{path}:1: there is no header. Start with `name:` and `description:` between `---` lines.")
    closing = _CLOSING.search(text, opening.end())
    if not closing:
        raise InvalidFile(f"{path}:1: the header never ends. Close it with a `---` line.")
    header, first_line = text[opening.end() : closing.start()], opening[0].count("\n") + 1
    if len(header) > MAX_HEADER_CHARACTERS:
        raise InvalidFile(f"{path}: the header is over {MAX_HEADER_CHARACTERS:,} characters. Move text to the body.")
    try:
        found = _parse(header, first_line, path)
    except _NotYaml:
        found = _recover(header, first_line, path, known)

    # `max_turns` and `Tools` mean what they seem to; as unknown fields they would limit nothing.
    spellings = {_fold(key): key for key in known}
    fields: dict[str, object] = {}
    unknown = []
    for written, value, line in found:
        key = spellings.get(_fold(written))
        if key is None:
            unknown.append(written)
        elif key in fields:
            raise InvalidFile(f"{path}:{line}: `{key}` is given twice. Keep one.")
        else:
            fields[key] = value
    return Document(fields, list(dict.fromkeys(unknown)), text[closing.end() :].strip())


def _fold(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).lower()


def _parse(text: str, first_line: int, path: Path) -> list[_Field]:
    import yaml

    values = count()

    def plain(node: "yaml.Node", depth: int, is_json: bool = False) -> object:
        if next(values) > MAX_HEADER_VALUES or depth > MAX_HEADER_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, depth + 1, is_json) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            if node.style is None and node.value in ("", "~", "null", "Null", "NULL"):
                return None
            if is_json and node.style is None and _JSON_LITERAL.fullmatch(node.value):
                return json.loads(node.value.lower())
            # An emoji written as two `\u` escapes must become one character, or it can't be recorded.
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        mapping = {}
        for key, value, line in pairs(node, depth + 1, is_json):
            if key in mapping:
                raise InvalidFile(f"{path}:{line}: `{key}` is given twice. Keep one.")
            mapping[key] = value
        return mapping

    def pairs(node: "yaml.Node", depth: int, is_json: bool = False) -> list[_Field]:
        fields = []
        for key, value in node.value:
            name = str(plain(key, depth))
            read = plain(value, depth, is_json or (not depth and _fold(name) == "modeloptions"))
            fields.append(_Field(name, read, first_line + key.start_mark.line))
        for field in fields:
            if field.key == "<<":
                raise InvalidFile(f"{path}:{field.line}: `<<` merges are not read. Write the fields out.")
        return fields

    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise _NotYaml("expected `field: value`, with a space after the colon", first_line)
        return pairs(root, 0) if root else []
    except yaml.MarkedYAMLError as error:
        line = first_line + (error.problem_mark.line if error.problem_mark else 0)
        raise _NotYaml(error.problem or "invalid YAML", min(line, first_line + text.count("\n") - 1)) from None
    except (yaml.YAMLError, ValueError):
        raise _NotYaml("it holds a character that YAML forbids", first_line) from None
    except RecursionError:
        raise InvalidFile(
            f"{path}: the header has over {MAX_HEADER_VALUES:,} values or {MAX_HEADER_DEPTH} levels,"
            " counting its aliases. Simplify it."
        ) from None


def _recover(header: str, first_line: int, path: Path, known: Collection[str]) -> list[_Field]:
    """Takes each known key at column 0 as the start of a field, and reads the fields one by one."""
    keys = "|".join(map(re.escape, [*known, *_FOREIGN]))
    fields = []
    line = first_line
    for chunk in re.split(rf"""^(?=["']?(?:{keys})["']?[ \t]*:)""", header, flags=re.MULTILINE):
        key, _, value = chunk.partition(":")
        key = key.strip("\"' \t")
        try:
            fields += _parse(chunk, line, path)
        except _NotYaml as error:
            if key == "description" or (key in _FOREIGN and key not in known):
                fields.append(_Field(key, _free_text(key, value, line, path), line))
            elif key in known and re.fullmatch(r"\s*(\*|\[\s*\*\s*\]|- \*)\s*(#.*\s*)?", value):
                fields.append(_Field(key, "*", line))
            else:
                raise InvalidFile(
                    f"{path}:{error.line}: the header can't be read: {error.problem}. Put quotes around"
                    " a value that holds `: `, `#` or `*`, and indent with spaces."
                ) from None
        line += chunk.count("\n")
    return fields


def _free_text(key: str, value: str, line: int, path: Path) -> str:
    first, _, rest = value.partition("\n")
    if limit := _LIMITS.search(rest):
        line += 1 + rest.count("\n", 0, limit.start())
        raise InvalidFile(
            f"{path}:{line}: `{limit[1]}:` could be a field or a part of `{key}`. Write the field in its"
            f" usual spelling at the start of its line, or put quotes around `{key}`."
        )
    first = "" if re.fullmatch(r"\s*[|>][+-]?\s*", first) else first
    text = f"{first.strip()}\n{textwrap.dedent(rest)}".strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text

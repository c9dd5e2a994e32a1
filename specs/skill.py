"""A skill: instructions in `skills/<name>/SKILL.md` that an agent loads when it needs them."""

import re
import shlex
from pathlib import Path

from msgspec import Struct

from jalon.specs.folders import absolute
from jalon.specs.header import read_document
from jalon.specs.text import InvalidFile

SKILL_FILE = "SKILL.md"
_USER_ONLY = "disable-model-invocation"
# Known so that a header which isn't valid YAML is still cut at the right places.
_FIELDS = ("name", "description", _USER_ONLY, "license", "metadata", "model", "user-invocable", "arguments")


class Skill(Struct, frozen=True, kw_only=True):
    name: str
    description: str
    path: str
    body: str
    user_only: bool = False
    """Its author doesn't want a model to choose it unasked."""
    arguments: tuple[str, ...] = ()
    """Names for the first arguments, in order."""

    def filled(self, given: str, project_root: str) -> str:
        """Its instructions, with `$ARGUMENTS`, `$ARGUMENTS[0]`, `$0` and `$name` replaced."""
        try:
            words = shlex.split(given)
        except ValueError:
            words = given.split()
        values = (
            {"ARGUMENTS": given} | dict.fromkeys(self.arguments, "") | dict(zip(self.arguments, words, strict=False))
        )
        values |= {key: word for at, word in enumerate(words) for key in (str(at), f"ARGUMENTS[{at}]")}
        folders = {"{CLAUDE_SKILL_DIR}": str(Path(self.path).parent), "{CLAUDE_PROJECT_DIR}": project_root}
        names = "".join(rf"|{re.escape(name)}\b" for name in self.arguments)
        pattern = re.compile(rf"(\\?)\$(ARGUMENTS(?:\[\d+\])?|\d+\b|\{{CLAUDE_\w+_DIR\}}{names})")
        text = pattern.sub(lambda it: it[0][1:] if it[1] else (values | folders).get(it[2], it[0]), self.body)
        is_used = any(not escape and name in values for escape, name in pattern.findall(self.body))
        return text if is_used or not given else f"{text}\n\nApply it to: {given}"


def read_skill(file: str | Path) -> Skill:
    """Raises InvalidFile. The name defaults to the folder's, and the description to the first line."""
    path = absolute(file)
    fields, _, body = read_document(path, _FIELDS)
    name = fields.get("name") or path.parent.name
    description = fields.get("description") or body.partition("\n")[0].lstrip("# ")
    if not isinstance(name, str) or not isinstance(description, str):
        raise InvalidFile(f"{path}: `name` and `description` must be text. Put them in quotes.")
    named = fields.get("arguments")
    return Skill(
        name=name.strip(),
        description=description.strip(),
        path=str(path),
        body=body,
        user_only=str(fields.get(_USER_ONLY)).lower() in ("true", "yes", "on"),
        arguments=tuple(
            re.findall(r"[^\W\d][\w-]*", " ".join(map(str, named if isinstance(named, list) else [named or ""])))
        ),
    )

"""A skill: instructions in `skills/<name>/SKILL.md` that an agent loads when it needs them."""

from pathlib import Path

from msgspec import Struct

from jalon.specs.folders import absolute
from jalon.specs.header import read_document
from jalon.specs.text import InvalidFile

SKILL_FILE = "SKILL.md"
_USER_ONLY = "disable-model-invocation"
# Known so that a header which isn't valid YAML is still cut at the right places.
_FIELDS = ("name", "description", _USER_ONLY, "license", "metadata", "model", "user-invocable")


class Skill(Struct, frozen=True, kw_only=True):
    name: str
    description: str
    path: str
    body: str
    user_only: bool = False
    """Its author doesn't want a model to choose it unasked."""


def read_skill(file: str | Path) -> Skill:
    """Raises InvalidFile. The name defaults to the folder's, and the description to the first line."""
    path = absolute(file)
    fields, _, body = read_document(path, _FIELDS)
    name = fields.get("name") or path.parent.name
    description = fields.get("description") or body.partition("\n")[0].lstrip("# ")
    if not isinstance(name, str) or not isinstance(description, str):
        raise InvalidFile(f"{path}: `name` and `description` must be text. Put them in quotes.")
    return Skill(
        name=name.strip(),
        description=description.strip(),
        path=str(path),
        body=body,
        user_only=str(fields.get(_USER_ONLY)).lower() in ("true", "yes", "on"),
    )

"""The narrowest rule that allows a call, for a person who says "always"."""

import os
import re
from collections.abc import Mapping

from msgspec.structs import replace

from jalon.specs.permissions.decision import decide
from jalon.specs.permissions.paths import Where, below
from jalon.specs.permissions.rules import Rules, parse_rule

_NAMED_BY = {"Bash": "command", "Agent": "subagent_type", "Skill": "skill", "Schedule": "action"}
_LONGEST_RULE = 500


def narrow_rule(rules: Rules, tool: str, arguments: Mapping[str, object], where: Where) -> str | None:
    """None if no rule would cover this call and little else, or if the call would be asked for all the same."""
    if tool in _NAMED_BY:
        subject = str(arguments[_NAMED_BY[tool]]).strip()
        # A rule has no way to spell a star.
        if "*" in subject or "\n" in subject:
            return None
        rule = f"{tool}({subject})"
    elif tool in ("Read", "Edit", "Write"):
        rule = f"{'Read' if tool == 'Read' else 'Edit'}({_anchored(str(arguments['file_path']), where)})"
    elif tool in ("Glob", "Grep"):
        rule = f"Read({_anchored(str(arguments.get('path') or '.'), where).rstrip('/')}/**)"
    else:
        rule = tool
    try:
        parse_rule(rule)
    except ValueError:
        return None
    found = decide(replace(rules, allow=(*rules.allow, rule)), tool, arguments, where)
    return rule if found.decision == "allow" and len(rule) <= _LONGEST_RULE else None


def _anchored(path: str, where: Where) -> str:
    whole = os.path.normpath(where.absolute(path))
    inside = below(where.project_root, whole)
    return "/" + re.sub(r"[\\*?\[\]]", r"\\\g<0>", whole if inside is None else inside)

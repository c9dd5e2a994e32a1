"""The file that `jalon agent new` writes."""

import re

_TEMPLATE = """\
---
name: "{name}"
# A parent chooses its sub-agents by their descriptions.
description: Say in one sentence what this agent does and when to use it.

# The rest is optional. Remove the `# ` before a field to use it.

# The model's name, or a piece of it. A sub-agent has its parent's by default.
# model: haiku

# More fields for each request to the model.
# modelOptions: {{reasoning_effort: high}}

# How many steps it may take: low (10), medium (25) or high (50).
# effort: medium

# How far it goes unwatched: assisted, supervised, bounded_autonomous or long_autonomous.
# autonomy: supervised

# Whether it writes a plan before it acts: never, auto or always. Nobody approves such a plan.
# planning: auto

# How long it may run, such as 90s, 30m or 2h.
# timeout: 30m

# The tools that it has. Without this field, it has them all.
# tools: Read, Grep, Glob, Bash

# The skills that it starts with. Without this field, it may load any.
# skills: []

# What becomes of a call that needs approval: wait (for a person), deny or allow.
# permissionMode: wait

# Rules added to those in settings.json. Deny beats ask, and ask beats allow.
# permissions:
#   allow: [Read, Grep, Glob, "Bash(git diff *)"]
#   deny: ["Bash(git push *)", "Read(.env)"]

# Set this to keep the project's JALON.md out of its prompt.
# omitMd: true
---

# Instructions system

Describe who this agent is and how it works.

# Missions

1. List what it must do, in order. Name the sub-agents that it should start, and say which run in parallel.

# Constraints

- List what it must not do, and when it must ask a person. This section is optional.

# Output

Describe the answer that it gives at the end.
"""


def agent_template(name: str) -> str:
    """A commented AGENT.md for a folder of this name. Raises ValueError for a name that can't be one."""
    if not re.fullmatch(r"[^\W_][\w.-]{0,63}", name):
        raise ValueError(
            f"{name!r} can't name an agent. Use up to 64 letters, digits, `-`, `_` and `.`,"
            " starting with a letter or a digit."
        )
    return _TEMPLATE.format(name=name)

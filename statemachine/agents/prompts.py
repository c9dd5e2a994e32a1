"""The words that Jalon adds to a conversation. Each use is recorded, so rewording them disturbs no paused run."""

import json
from pathlib import Path
from typing import Any, Final

from jalon.statemachine.agents.role import Role

DEFAULT_TASK: Final = "Carry out your mission as it is described."
LAST_CALL: Final = (
    "You have used all your steps, and can call no more tools. Write your final answer now, from what you have, "
    "and say what you could not finish."
)
NO_SUMMARY: Final = "The agent ran out of steps, and wrote no summary."

_AS_SUB_AGENT: Final = "Another agent gave you this task, and will get your last message and nothing else."
_CANNOT_ASK: Final = "You can't ask a person. Where one is needed, stop on that point and say so in your answer."


def system_prompt(role: Role, schema: dict[str, Any] | None) -> str:
    project = role.setup.project
    parts = [role.agent.prompt]
    if project.context and not role.agent.omit_context:
        parts.append(f"# Project context, from {Path(project.context.path).name}\n\n{project.context.text}")
    notes = [f"Your working directory is {project.working_directory}."]
    if role.parents:
        notes += [_AS_SUB_AGENT] if "RequestIntervention" in role.tools else [_AS_SUB_AGENT, _CANNOT_ASK]
    if schema is not None:
        notes.append(f"Your final answer must be JSON that fits this schema, and nothing else: {json.dumps(schema)}")
    return "\n\n".join([*parts, " ".join(notes)])


def misfit(problem: str) -> str:
    return f"That answer doesn't fit the schema: {problem}. Give the whole answer again, as JSON alone."

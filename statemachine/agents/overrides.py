"""`jalon agent set`: a person's choice for one agent, kept in their own settings and not in its file."""

import json
import os
from pathlib import Path

from jalon.providers.tools.files import replace_file
from jalon.providers.tools.workspace import ToolFailure
from jalon.specs import folders
from jalon.specs.project import find_project, load_agent
from jalon.specs.text import read_text
from jalon.specs.tiers import CHOICES, tier_named
from jalon.statemachine.core.frontend import InvalidInput

UNSET = "default"


def set_autonomy(reference: str, value: str) -> Path:
    """For an agent given by its name or its file. Gives the settings file that holds the choice."""
    if (tier := tier_named(value)) is None and value != UNSET:
        raise InvalidInput(f"The autonomy is {CHOICES}, or `{UNSET}` to take a choice back; not {value!r:.80}.")
    known = {agent.name: agent.path for agent in find_project().agents}
    if reference not in known and not os.path.exists(reference):
        raise InvalidInput(f"There is no agent {reference!r:.80}. The agents here: {', '.join(known) or 'none'}.")
    agent, project = load_agent(known.get(reference, reference))
    # It refuses a file that can't be read, which rewriting would destroy.
    project.read_settings()
    home = folders.folder_holding(Path(agent.path)) or Path([*project.config_folders, project.global_folder][0])
    file = home / folders.SETTINGS_FILES[-1]
    settings = json.loads(read_text(file)) if file.exists() else {}
    agents = settings.setdefault(next((key for key in settings if key.lower().strip() == "agents"), "agents"), {})
    if not isinstance(agents, dict) or not isinstance(fields := agents.setdefault(agent.name, {}), dict):
        raise InvalidInput(f'{file}: `agents` holds something else. Make it like {{"{agent.name}": {{}}}}.')
    fields.update(autonomy=tier) if tier else fields.pop("autonomy", None)
    try:
        replace_file(file, f"{json.dumps(settings, indent=2, ensure_ascii=False)}\n".encode(errors="backslashreplace"))
    except (OSError, ToolFailure) as error:
        raise InvalidInput(f"Can't write {file}: {error}") from None
    return file

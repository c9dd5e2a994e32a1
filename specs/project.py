"""All that a run of an agent starts from, gathered from the project's folders and the global one."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from jalon.specs import catalog, folders
from jalon.specs.agent import Agent, agent_path, read_agent
from jalon.specs.context import Context, read_context
from jalon.specs.permissions.decision import decide
from jalon.specs.permissions.paths import Where
from jalon.specs.permissions.rules import Rules, parse_rule
from jalon.specs.settings import Settings, read_settings
from jalon.specs.skill import Skill, read_skill
from jalon.specs.text import InvalidFile, read_text
from jalon.specs.tools import BUILT_IN_TOOLS, tool_of

_PARENT_TOOLS = ("Agent", "RequestIntervention")
_OTHER_CODE = (".js", ".mjs", ".cjs", ".ts", ".mts", ".sh")


class Project(Struct, frozen=True, kw_only=True):
    """A snapshot that can be recorded. Settings are not in it, since they are read again at each resume."""

    root: str
    working_directory: str
    config_folders: tuple[str, ...]
    """The project's own, strongest first; the global one is apart."""
    global_folder: str
    agents: tuple[Agent, ...]
    """By name, without the parent."""
    skills: tuple[Skill, ...]
    context: Context | None
    tool_files: tuple[str, ...]
    """Weakest first, as are `mcp_files`: a later definition replaces an earlier one of the same name."""
    mcp_files: tuple[str, ...]
    warnings: tuple[str, ...]

    def read_settings(self) -> Settings:
        """As they are on disk now. Raises InvalidFile."""
        return read_settings(reversed(dict.fromkeys([*map(Path, self.config_folders), self.own_folder])))

    @property
    def own_folder(self) -> Path:
        """Where a choice that is made for this project is saved. It may not exist yet."""
        root = Path(self.root)
        return next((it for it in map(Path, self.config_folders) if it.parent == root), root / ".jalon")

    def named_by(self, agent: Agent) -> tuple[str, ...]:
        """The sub-agents that its prompt names, in that order."""
        starts = {}
        prompt = agent.prompt
        for name in sorted((other.name for other in self.agents), key=len, reverse=True):
            pattern = re.compile(rf"(?<![\w-]){re.escape(name)}(?![\w-])")
            if name != agent.name and (match := pattern.search(prompt)):
                starts[name] = match.start()
                prompt = pattern.sub(" " * len(name), prompt)  # `code reviewer` doesn't name `reviewer`.
        return tuple(sorted(starts, key=starts.__getitem__))

    def skills_of(self, agent: Agent) -> tuple[Skill, ...]:
        """Those that it lists, or when it has no list, all that a model may choose."""
        if agent.skills is None:
            return tuple(skill for skill in self.skills if not skill.user_only)
        return tuple(skill for skill in self.skills if skill.name in agent.skills)

    def where(self, journal: str | None = None, agent: Agent | None = None) -> Where:
        """For `decide`. `journal` is the path of the SQLite file, and `agent` the run's parent."""
        config_folders = (*self.config_folders, self.global_folder)
        inside = tuple(os.path.realpath(folder) + "/" for folder in config_folders)
        files = [*(each.path for each in self.agents), *([agent.path] if agent else []), *self.tool_files]
        outside = [path for path in files if not os.path.realpath(path).startswith(inside)]
        return Where(
            project_root=self.root,
            working_directory=self.working_directory,
            home=str(Path.home()),
            config_folders=config_folders,
            config_files=(os.path.join(self.root, ".mcp.json"), *outside),
            journal=str(folders.absolute(journal)) if journal else None,
        )


def load_agent(file: str | Path, launched_from: str | Path = ".") -> tuple[Agent, Project]:
    """An agent and the project that it runs in. Raises InvalidFile for the agent or the context file."""
    launch = folders.absolute(launched_from)
    path = agent_path(launch / os.path.expanduser(file))
    holder = folders.folder_holding(path)
    warnings = []
    if holder and not folders.is_global(holder) and not folders.is_home(holder.parent):
        root = directory = holder.parent
        own = [holder]
        warnings = [
            f"{other / name} doesn't apply to agents in {holder}. Copy the rules that should."
            for other in folders.config_folders_in(root)
            for name in folders.SETTINGS_FILES
            if other != holder and os.path.exists(other / name)
        ]
    else:
        # A personal or loose agent works where it is launched, under the rules of the project there.
        root, directory = folders.find_root(launch), launch
        own = folders.config_folders_in(root)
        if holder and not folders.is_global(holder) and holder not in own:
            own.append(holder)
    tool_files = _tool_files(own)
    agent = read_agent(path, _function_names(tool_files))
    if holder is None:
        beside = [catalog.neighbours(path)]
    else:
        beside = [] if folders.is_global(holder) else [list(catalog.agent_files(holder / "agents"))]
    project = _gather(root, directory, own, beside, warnings, agent)
    return agent, project


def find_project(directory: str | Path = ".") -> Project:
    """The project that a directory is in, with every configuration folder at its root."""
    here = folders.absolute(directory)
    root = folders.find_root(here)
    own = folders.config_folders_in(root)
    return _gather(root, here, own, [list(catalog.agent_files(folder / "agents")) for folder in own], [], None)


def rules_for(settings: Settings, agent: Agent | None = None, parents: Sequence[Agent] = ()) -> Rules:
    """The rules and tools of an agent that `parents` started. It inherits their denies and asks only."""
    base = settings.permissions
    if agent is None:
        return base
    line = [*parents, agent]
    scoped = [entry for each in line for entry in each.disallowed_tools if parse_rule(entry).pattern]
    withheld = [rule.tool for rule in map(parse_rule, agent.disallowed_tools) if not rule.pattern]
    unnamed = [tool for tool in _PARENT_TOOLS if tool not in map(tool_of, agent.tools or ())]
    tools = agent.tools
    if tools is not None:
        # Only a built-in tool's pattern can be enforced. Another's entry gives nothing.
        tools = tuple(entry for entry in tools if "(" not in entry or tool_of(entry) in BUILT_IN_TOOLS)
        tools += () if parents else tuple(unnamed)
    return Rules(
        allow=base.allow + agent.permissions.allow,
        ask=(*base.ask, *(rule for each in line for rule in each.permissions.ask)),
        deny=(*base.deny, *(rule for each in line for rule in each.permissions.deny), *scoped),
        tools=tools,
        withheld=(*withheld, *(unnamed if parents else ())),
        writes_stay_inside=base.writes_stay_inside,
    )


def _gather(
    root: Path,
    directory: Path,
    own: list[Path],
    agent_levels: list[list[Path]],
    warnings: list[str],
    parent: Agent | None,
) -> Project:
    shared = folders.global_folder()
    tool_files = _tool_files(own)
    custom_tools = _function_names(tool_files)
    agents = catalog.collect(
        [*agent_levels, catalog.agent_files(shared / "agents")],
        lambda path: read_agent(path, custom_tools),
        warnings,
        strays=parent is not None and folders.folder_holding(Path(parent.path)) is None,
    )
    skills = catalog.collect([catalog.skill_files(each / "skills") for each in (*own, shared)], read_skill, warnings)
    warnings += _lacking_skills(parent, skills) if parent else []
    agents = [replace(agent, warnings=(*agent.warnings, *_lacking_skills(agent, skills))) for agent in agents]
    warnings += [
        f"{folder / 'rules'} is not loaded. Import the rules that should be, with @ in CLAUDE.md."
        for folder in own
        if folder.name == ".claude" and any(folder.glob("rules/**/*.md"))
    ]
    warnings += [
        f"{path} is skipped, since custom tools are Python files. Write it in Python, or serve it by MCP."
        for folder in (*own, shared)
        for path in sorted((folder / "tools").glob("[!._]*"))
        if path.suffix in _OTHER_CODE
    ]
    mcp_files = [shared / "mcp.json", root / ".mcp.json", *(folder / "mcp.json" for folder in reversed(own))]
    project = Project(
        root=str(root),
        working_directory=str(directory),
        config_folders=tuple(map(str, own)),
        global_folder=str(shared),
        agents=tuple(agent for agent in agents if parent is None or agent.name != parent.name),
        skills=tuple(skills),
        context=None,
        tool_files=tuple(map(str, tool_files)),
        mcp_files=tuple(str(path) for path in mcp_files if os.path.isfile(path)),
        warnings=(),
    )
    context = read_context(root, own, lambda path: _why_not_import(project, path), warnings)
    return replace(project, context=context, warnings=tuple(warnings))


def _lacking_skills(agent: Agent, skills: Sequence[Skill]) -> list[str]:
    lacking = [name for name in agent.preloaded if name not in (skill.name for skill in skills)]
    return [f"{agent.path}: `skills` names skills that aren't there: {', '.join(lacking)}."] if lacking else []


def _why_not_import(project: Project, path: Path) -> str | None:
    """A cloned repository must not have a file of yours sent to the model, so its own allow rules don't count."""
    where, call = project.where(), {"file_path": str(path)}
    if (found := decide(project.read_settings().permissions, "Read", call, where)).decision == "deny":
        return f"the rule {found.rule} denies it."
    if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(project.root)):
        return None
    if decide(read_settings().permissions, "Read", call, where).decision == "allow":
        return None
    return f"it is outside the project. Allow Read(/{path}) in the global settings."


def _tool_files(own: list[Path]) -> list[Path]:
    weakest_first = (folders.global_folder(), *reversed(own))
    return [path for folder in weakest_first for path in sorted((folder / "tools").glob("[!._]*.py"))]


def _function_names(tool_files: list[Path]) -> set[str]:
    """Enough to tell a custom tool from a misspelt one, without running the files."""
    names = set()
    for path in tool_files:
        with suppress(InvalidFile):  # Loading the tool reports it.
            names |= set(re.findall(r"^(?:async )?def (\w+)", read_text(path), re.MULTILINE))
    return names

"""Where configuration is kept."""

import os
from pathlib import Path

CONFIG_FOLDER_NAMES = (".jalon", ".maia", ".claude")
SETTINGS_FILES = ("settings.json", "settings.local.json")
CONFIG_ENTRIES = (*SETTINGS_FILES, "agents", "skills", "tools", "mcp.json")
CONTEXT_FILES = ("JALON.md", "MAIA.md", "AGENTS.md", "CLAUDE.md")


def absolute(path: str | Path) -> Path:
    """Links are kept: an agent linked into a project belongs to that project."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def global_folder() -> Path:
    """`$JALON_HOME`, else `~/.jalon`."""
    return absolute(os.environ.get("JALON_HOME") or "~/.jalon")


def is_global(folder: Path) -> bool:
    return os.path.realpath(folder) == os.path.realpath(global_folder())


def is_home(folder: Path) -> bool:
    return os.path.realpath(folder) == os.path.realpath(Path.home())


def folder_holding(agent_file: Path) -> Path | None:
    """The configuration folder under whose `agents/` the file is."""
    for agents in agent_file.parents:
        if agents.name == "agents" and (agents.parent.name in CONFIG_FOLDER_NAMES or is_global(agents.parent)):
            return agents.parent
    return None


def is_claude_file(file: str | Path) -> bool:
    """Whether an agent's file or a settings file is Claude Code's too."""
    return (folder_holding(Path(file)) or Path(file).parent).name == ".claude"


def config_folders_in(root: Path) -> list[Path]:
    folders = (root / name for name in CONFIG_FOLDER_NAMES)
    return [folder for folder in folders if os.path.isdir(folder) and not is_global(folder)]


def find_root(directory: Path) -> Path:
    """The nearest folder with configuration, short of home and within the repository; else `directory`."""
    for folder in (directory, *directory.parents):
        if is_home(folder):
            break
        if config_folders_in(folder):
            return folder
        if os.path.exists(folder / ".git"):
            break
    return directory

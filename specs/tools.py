"""The names of tools, as agent files and permission rules write them."""

import re
from fnmatch import fnmatchcase

BUILT_IN_TOOLS = ("Agent", "Bash", "Edit", "Glob", "Grep", "Read", "RequestIntervention", "Schedule", "Skill", "Write")

# Given only where they apply, and a custom tool may take their names.
OPTIONAL_TOOLS = ("BashOutput", "Memory")


def tool_of(entry: str) -> str:
    """`Bash` for `Bash(git *)`, and `Agent` for its older name `Task`."""
    name = entry.partition("(")[0].strip()
    return "Agent" if name == "Task" else name


def names_tool(name: str, tool: str) -> bool:
    """Whether `name` is that tool, its MCP server, or a pattern such as `mcp__docs__*` that fits it."""
    if name.startswith("mcp__"):
        # A rule may spell a server or a tool as its author does, where models are given `_` for a dot.
        name = re.sub(r"[^A-Za-z0-9_*-]", "_", name)
    if name.startswith("mcp__") and name.count("__") == 1 and tool.startswith(f"{name}__"):
        return True
    return fnmatchcase(tool, name)


def restricts_tool(name: str, tool: str) -> bool:
    """As `names_tool`, for a rule that takes away. It ignores case, and the underscores that a server's name loses."""
    name, tool = name.lower(), tool.lower()
    if names_tool(name, tool):
        return True
    return name.startswith("mcp__") and fnmatchcase(*(re.sub(r"[^a-z0-9*-]+", "_", it) for it in (tool, name)))


def server_rule(server: str) -> str:
    """The rule that covers all of a server's tools."""
    return f"mcp__{re.sub(r'[^A-Za-z0-9-]+', '_', server).strip('_')}"


def split_entries(text: str) -> list[str]:
    """`Read, Agent(a, b)` has two entries: commas and line ends separate only outside parentheses."""
    entries: list[list[str]] = [[]]
    depth = 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character in ",\n" and depth <= 0:
            entries.append([])
        else:
            entries[-1].append(character)
    return [entry for characters in entries if (entry := "".join(characters).strip())]

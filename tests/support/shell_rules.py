"""A project and its rules, for deciding on shell lines that are never run."""

from jalon.specs.permissions import Decision, Rules, Where, decide

WHERE = Where(
    project_root="/srv/proj",
    working_directory="/srv/proj",
    home="/home/dev",
    config_folders=("/srv/proj/.jalon", "/opt/jalon-home"),
    journal="/srv/data/runs.db",
)
WIDE = Rules(allow=("Bash", "Edit"), deny=("Bash(git push *)", "Bash(rm *)", "Edit(/config/**)", "Read(.env)"))
OPEN = Rules(allow=("Bash", "Edit"))


def bash(rules: Rules, command: str) -> Decision:
    return decide(rules, "Bash", {"command": command}, WHERE)

"""A project of agents, and a loopback model that answers each of them from a list."""

import json
import re
import textwrap

from support.model_server import ModelServer, call, reply

import jalon

KEY = "sk-test-0123456789"


def use(tool, **arguments):
    return reply(call(tool, arguments))


def launch(agent, prompt="Do it."):
    return call("Agent", {"subagent_type": agent, "prompt": prompt})


def bash(command):
    return call("Bash", {"command": command})


def agent_of(request):
    return re.match(r"I am (\S+)\.", request.messages[0]["content"])[1]


class Team:
    """`script[name]` holds an agent's answers by turn. A list in a turn's place is used up, attempt by attempt."""

    def __init__(self, folder):
        self.folder = folder
        self.script = {}
        self.server = ModelServer(self._answer, models=("big-sonnet", "small-haiku"))
        self.main = folder / ".jalon/agents/Main.md"
        self.agent("Main")

    def _answer(self, request):
        answer = self.script[agent_of(request)][request.turn]
        return answer.pop(0) if isinstance(answer, list) else answer

    def write(self, name, text):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        return file

    def agent(self, name, body="", **fields):
        header = "".join(f"{key}: {json.dumps(value)}\n" for key, value in fields.items())
        self.write(
            f".jalon/agents/{name}.md", f"---\nname: {name}\ndescription: The {name}.\n{header}---\nI am {name}. {body}"
        )

    def permissions(self, **rules):
        self.write(".jalon/settings.json", json.dumps({"permissions": rules}))

    def call(self, task="Go.", **options):
        return jalon.agent(self.main, **options)(task)

    def requests(self, agent):
        return [request for request in self.server.requests if agent_of(request) == agent]

    def results(self, agent):
        """What the tools told an agent, as of its last call to the model."""
        return [message["content"] for message in self.requests(agent)[-1].messages if message["role"] == "tool"]

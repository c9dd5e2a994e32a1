"""A project of agents, and a loopback model that answers each of them from a list."""

import json
import re
import textwrap
from collections import deque

from support.model_server import ModelServer, call, reply

import jalon
from jalon.specs.folders import global_folder
from jalon.statemachine.agents import prompts

KEY = "sk-test-0123456789"
JUDGES = {
    prompts.CRITIC: "critic",
    prompts.VERIFIER: "verifier",
    prompts.HAND_OVER: "hand-over",
    prompts.INTERVAL: "interval",
}


def use(tool, **arguments):
    return reply(call(tool, arguments))


def launch(agent, prompt="Do it."):
    return call("Agent", {"subagent_type": agent, "prompt": prompt})


def bash(command):
    return call("Bash", {"command": command})


def agent_of(request):
    system = request.messages[0]["content"]
    return JUDGES.get(system) or re.match(r"I am (\S+)\.", system)[1]


class Team:
    """`script[name]` holds an agent's answers by turn. A list in a turn's place is used up, attempt by attempt.

    Those given to `in_order` are used up request by request, whatever the conversation holds.
    """

    def __init__(self, folder):
        self.folder = folder
        self.script = {}
        self.server = ModelServer(self._answer, models=("big-sonnet", "small-haiku"))
        self.main = folder / ".jalon/agents/Main.md"
        self.agent("Main")

    def _answer(self, request):
        answers = self.script[agent_of(request)]
        if callable(answers):
            return answers(request)
        answer = answers.popleft() if isinstance(answers, deque) else answers[request.turn]
        return answer.pop(0) if isinstance(answer, list) else answer

    def in_order(self, **answers):
        self.script = {name.replace("_", "-"): deque(listed) for name, listed in answers.items()}

    def answer_with(self, function):
        self.script = {"Main": function}

    def global_settings(self, **settings):
        self.write(global_folder() / "settings.json", json.dumps(settings))

    def last_told(self, agent, request=-1):
        return self.requests(agent)[request].messages[-1]["content"]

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

    def settings(self, **settings):
        self.write(".jalon/settings.json", json.dumps(settings))

    def permissions(self, **rules):
        self.settings(permissions=rules)

    def call(self, task="Go.", **options):
        return jalon.agent(self.main, **options)(task)

    def requests(self, agent):
        return [request for request in self.server.requests if agent_of(request) == agent]

    def results(self, agent):
        """What the tools told an agent, as of its last call to the model."""
        return [message["content"] for message in self.requests(agent)[-1].messages if message["role"] == "tool"]

import asyncio
import json

import pytest

from jalon.providers.models.errors import ScriptExhausted
from jalon.providers.models.messages import Message, Usage
from jalon.providers.models.scripted import ScriptedModel
from jalon.specs.text import InvalidFile

READ = {"name": "Read", "arguments": {"file_path": "é.txt"}}
SCRIPT = {
    "Main": [{"tool_calls": [READ, READ]}, {"tool_calls": [READ], "usage": {"input_tokens": 9}}, "Done"],
    "reviewer": ["Fine"],
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "script.json").write_text(json.dumps(SCRIPT))
    return tmp_path / "script.json"


def ask(model, agent, *replies):
    messages = [Message("user", "Go"), *(reply.message for reply in replies)]
    return asyncio.run(model.reply(agent=agent, model="scripted", messages=messages))


def test_a_reply_depends_on_the_agent_and_its_conversation_alone(path):
    model = ScriptedModel(path)
    first = ask(model, "Main")
    assert ask(model, "reviewer").text == "Fine"
    second = ask(model, "Main", first)
    assert ask(model, "Main") == first
    assert ask(ScriptedModel(path), "Main", first) == second
    assert second.usage == Usage(9, 0)
    assert len({call.id for call in first.tool_calls + second.tool_calls}) == 3
    assert ask(model, "Main", first, second).text == "Done"


def test_a_script_that_runs_out_says_which_reply_it_lacks(path):
    model = ScriptedModel(path)
    with pytest.raises(ScriptExhausted, match=r"'reviewer' needs reply 2.*script\.json"):
        ask(model, "reviewer", ask(model, "reviewer"))
    with pytest.raises(ScriptExhausted, match=r"'Main', 'reviewer' but none for 'main'"):
        ask(model, "main")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"Main": [{"toolcalls": []}]}', "toolcalls"),
        ('{"Main": [{}]}', "needs `text` or `tool_calls`"),
        ('{"Main": "Done"}', "Expected `array`"),
        ('["Done"]', "no JSON object"),
    ],
)
def test_a_mistake_in_the_script_is_named_before_any_reply(path, text, cause):
    path.write_text(text)
    with pytest.raises(InvalidFile, match=cause):
        ScriptedModel(path)

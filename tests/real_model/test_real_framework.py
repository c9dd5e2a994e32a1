"""A Pydantic AI agent on a real model is killed in its tool, and resumes."""

from support.project import KILLED

FLOW = """
from pydantic_ai import Agent
from jalon.integrations.pydantic_ai import Durable, run

agent = Agent("openai-chat:{model}", instructions="You are a helpful assistant.", capabilities=[Durable()])

@agent.tool_plain(requires_approval=True)
def get_weather(city: str) -> str:
    "Get the weather in a city."
    probe.mark(city)
    probe.die_once()

@jalon.workflow
async def main() -> str:
    return (await run(agent, "What is the weather in Paris?", stream=True)).output
"""


def test_a_pydantic_ai_agent_on_a_real_model_is_approved_killed_and_resumed(project, real_model, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{real_model.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", real_model.api_key)
    project.write(FLOW.format(model=real_model.name))
    [request] = project.run(code=3)["requests"]
    assert request["subject"] == {"tool": "get_weather", "arguments": {"city": "Paris"}}
    project.jalon("approve", "run", "r1")
    project.resume(code=KILLED)
    assert [request["kind"] for request in project.resume(code=3)["requests"]] == ["doubt"]
    project.jalon("resolve", "run", "r2", "--applied", '"17 degrees"')
    result = project.resume()["result"]
    log = project.jalon("logs", "run").stdout
    print(log)
    assert project.effects == ["Paris"] and "17" in result
    assert log.count(": model started") == 2
    assert real_model.api_key.encode() not in project.db.read_bytes()

"""A real model calls a tool, its run is killed, and it resumes."""

import json

import httpx2
from support.pages import words
from support.project import KILLED

AGENT = """\
---
name: forecaster
description: Tells the weather.
model: smol
tools: get_weather
disallowedTools: Agent, RequestIntervention
permissions: {allow: [get_weather]}
maxTurns: 3
---
You are a helpful assistant.
"""


def test_an_agent_on_a_real_model_is_killed_in_its_tool_and_resumes(project, real_model, monkeypatch):
    monkeypatch.setenv("LITELLM_BASE_URL", real_model.url)
    monkeypatch.setenv("LITELLM_API_KEY", real_model.api_key)
    for folder in ("agents", "tools"):
        (project.folder / ".jalon" / folder).mkdir(parents=True)
    (project.folder / ".jalon/agents/forecaster.md").write_text(AGENT)
    (project.folder / ".jalon/tools/weather.py").write_text("""
import os
import jalon

@jalon.step
def get_weather(city: str) -> str:
    "Get the weather in a city."
    with open("effects", "a") as file:
        print(city, file=file)
    os.kill(os.getpid(), 9)

@get_weather.reconcile
def looked_up(city: str) -> str:
    return "17 degrees"
""")
    project.jalon("run", ".jalon/agents/forecaster.md", "What is the weather in Paris?", "--id", "run", code=KILLED)
    result = project.resume()["result"]
    log = project.jalon("logs", "run").stdout
    print(log)
    assert project.effects == ["Paris"] and "17" in result
    assert log.count(": model started") == 2
    assert real_model.api_key.encode() not in project.db.read_bytes()

    link = project.spawn("ui", "--port", 0).stdout.readline().strip()
    with httpx2.Client(follow_redirects=True, trust_env=False) as browser:
        page = words(browser.get(link.replace("/?", "/runs/run?tab=conversations&")))
    entries = [json.loads(line)["entry"] for line in project.jalon("logs", "run", "--json").stdout.splitlines()]
    usages = [it["result"]["usage"] for it in entries if it.get("tokens")]
    sent, got = (sum(usage[side] for usage in usages) for side in ("input_tokens", "output_tokens"))
    assert len(usages) == 2 and f"Tokens: {sent:,} in · {got:,} out" in page and f"Tokens {sent + got:,}" in page
    assert f"get_weather city Paris Result of get_weather 17 degrees forecaster {' '.join(result.split())}" in page

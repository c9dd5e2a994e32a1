"""The frameworks' agents in real processes, which really die."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import frameworks
from support.forking import Forker
from support.liveness import wait_for
from support.model_server import call, reply
from support.project import KILLED

ADAPTERS = {
    "pydantic_ai": "pydantic-ai",
    "openai_agents": "openai-agents",
    "langchain": "langchain",
    "langgraph": "langchain",
}
FLOW = """
import frameworks

async def lookup(order: str) -> str:
    probe.mark(f"lookup {{order}}")
    if order == "slow":
        await probe.until("recorded")
        probe.die_once("among tools")
    return order

def refund(amount: int) -> str:
    probe.mark("refund")
    probe.die_once("in refund")
    return "refunded"

agent = frameworks.{kind}({url!r}, [lookup, refund], effects={{"lookup": "none"}}, asks=["refund"])

@jalon.workflow
async def main() -> str:
    return agent.text(await agent.call("Refund order 17."))
"""


@pytest.fixture(scope="module")
def forker():
    loaded = [f"jalon.integrations.{name}" for name in ADAPTERS]
    with Forker(*loaded, "langchain_openai", "pydantic_ai.models.openai") as started:
        yield started


@pytest.mark.chaos
@pytest.mark.parametrize("store", ["sqlite", "postgres"])
@pytest.mark.parametrize("kind", frameworks.FRAMEWORKS)
def test_kills_among_tools_while_waiting_and_in_a_payment_repeat_no_effect_and_no_model_call(project, model, kind):
    shutil.copy(frameworks.__file__, project.folder)
    project.write(FLOW.format(kind=kind, url=model.url))
    lookups = (call("lookup", {"order": order}, id=order) for order in ("slow", "fast"))
    model.script = [reply(*lookups), reply(call("refund", {"amount": 120})), "All done."]

    running = project.start()
    project.wait_for_effect("lookup fast")
    wait_for(lambda: project.count("""entries WHERE body LIKE '%"result":"fast"%'"""))
    project.touch("recorded")
    project.finish(running, KILLED)

    waiting = project.spawn("resume", "run", "-q")
    wait_for(lambda: project.count("entries WHERE body LIKE '%request_opened%'"))
    waiting.kill()
    project.finish(waiting, KILLED)
    assert project.resume(code=3)["state"] == "waiting"

    answer = ("reply", "run", "r1", "yes") if kind == "LangGraph" else ("approve", "run", "r1")
    project.jalon(*answer)
    project.resume(code=KILLED)
    assert [request["kind"] for request in project.resume(code=3)["requests"]] == ["doubt"]
    project.jalon("resolve", "run", "r2", "--applied", '"was refunded"')
    assert project.resume()["result"] == "All done."
    assert sorted(project.effects) == ["lookup fast", "lookup slow", "lookup slow", "refund"]
    assert (len(model.requests), model.tool_results[-1]) == (3, "was refunded")
    project.jalon("verify")


@pytest.mark.parametrize("page", ["pydantic-ai", "openai-agents", "langchain", "langgraph"])
def test_the_example_of_each_page_of_the_manual_runs(project, model, page):
    text = (Path(__file__).parents[2] / f"docs/{page}.md").read_text()
    code, commands = re.findall(r"```(?:python|sh)\n(.*?)```", text, re.DOTALL)
    (project.folder / "flow.py").write_text(code)
    calls = [reply(call("lookup", {"order": "17"})), reply(call("refund", {"amount": 120}))]
    model.script = ["A draft."] if page == "langgraph" else [*calls, "It left today."]
    env = {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "key"}
    for line in commands.splitlines():
        output = project.jalon(*shlex.split(line, comments=True)[1:], code=3 if "exits 3" in line else 0, env=env)
    assert (output.stdout, len(model.requests)) == ("It left today.\n", len(model.script))
    assert project.json("workflow", "last")["cost"] > 0


def test_jalon_loads_no_framework_and_a_missing_one_names_its_extra():
    script = f"""
import importlib, sys
import jalon, jalon.integrations, jalon.testing
packages = {{"pydantic_ai", "agents", "langchain", "langchain_core", "langgraph", "genai_prices", "openai"}}
assert not packages & sys.modules.keys()
sys.modules.update(dict.fromkeys(packages))
for name in {list(ADAPTERS)}:
    try:
        importlib.import_module("jalon.integrations." + name)
    except ImportError as error:
        print(str(error).rpartition(": ")[2])
"""
    said = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True).stdout
    assert said.splitlines() == [f"pip install 'jalon[{extra}]'" for extra in ADAPTERS.values()]

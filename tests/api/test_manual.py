"""The manual's code runs, and says what the product does."""

import json
import re
import runpy
import shlex
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
import typer.main
from support.commands import in_process
from support.liveness import wait_for

import jalon.testing
from jalon.cli.app import MODULES, build
from jalon.specs.mcp import read_mcp_servers
from jalon.specs.settings import read_settings

ROOT = Path(__file__).resolve().parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands_in(block):
    """What follows `jalon` on each line, without its comment."""
    return re.findall(r"^(?:\$ )?jalon (.*?)(?: +#.*)?$", block, re.MULTILINE)


@pytest.fixture
def here(project, monkeypatch):
    return in_process(project, monkeypatch)


def test_the_readmes_first_workflow_runs_as_it_says(project):
    (project.folder / "flow.py").write_text(blocks("README.md", "python")[0])
    commands = next(block for block in blocks("README.md", "sh") if "flow.py" in block)
    for line in commands.splitlines():
        words = shlex.split(line, comments=True)[1:]
        output = project.jalon(*words, code=3 if "exits 3" in line else 0, fresh=True).stdout
    assert output == "paid 120\n"


def test_the_readmes_script_service_and_framework_agent_run(project):
    flow, script, service, agent = blocks("README.md", "python")
    for block in (flow, script, agent.replace("openai:gpt-6.1-sol", "test")):
        (project.folder / block.split()[1]).write_text(block)
    assert project.python("script.py", fresh=False).stdout == "waiting\n"
    project.jalon("approve", "refund-17", "r1")
    assert project.python("script.py", fresh=False).stdout == "done\n"

    serving = textwrap.indent(f"{service}    print(await engine.result('refund-18'))\n", "    ")
    project.write(f"from flow import refund\nasync def main():\n{serving}asyncio.run(main())", "service.py")
    process = project.spawn("service.py", program=(sys.executable,))
    wait_for(lambda: project.count("requests WHERE run_id = 'refund-18'"))
    project.jalon("approve", "refund-18", "r1")
    assert project.finish(process).stdout == "paid 120\n"

    project.jalon("run", "support.py", "--input", '{"question": "Hello?"}')
    assert project.json("workflow", "last")["tokens"]


def test_the_readme_names_every_extra_and_only_targets_that_make_has():
    readme = (ROOT / "README.md").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {extra for extra in extras if f"`{extra}`" not in readme} <= {"dev", "docs"}
    targets = set(re.findall(r"(?:^|`)make ([\w-]+)", readme, re.MULTILINE))
    assert {"demo", "test"} <= targets <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def test_the_code_of_the_workflows_page_runs(project):
    (project.folder / "page.py").write_text("\n".join(blocks("docs/workflows.md", "python")))
    project.python("page.py")
    assert project.json("result", "sweep-1") == ["restart search"]


def test_the_code_of_the_values_page_runs(project):
    (project.folder / "page.py").write_text("\n".join(blocks("docs/values.md", "python")))
    assert project.python("page.py").stdout == "['https://shop.example/orders/rice']\n"


def test_the_code_of_the_embedding_page_runs(project):
    (project.folder / "flow.py").write_text(blocks("docs/embedding.md", "python")[0])
    project.jalon("run", "flow.py", "--input", '{"shops": ["far away", "near"]}', "--no-wait", code=3)
    assert project.jalon("approve", "last", "r1", "--resume").stdout == "4\n"


def test_the_code_of_the_machines_page_runs(project):
    (project.folder / "flow.py").write_text(blocks("docs/machines.md", "python")[0])
    for line in blocks("docs/machines.md", "sh")[0].splitlines():
        output = project.jalon(*shlex.split(line, comments=True)[1:], code=3 if "exits 3" in line else 0).stdout
    assert json.loads(output) == {"item": "tea", "drafts": ["1 tea"]}


def test_the_code_of_the_flow_control_page_runs(project, tmp_path):
    page = "docs/flow-control.md"
    (project.folder / "flow.py").write_text("\n".join(blocks(page, "python")))
    (project.folder / "notes.csv").write_text("tenant,text\na,one\nb,two\n")
    batch, limiters = (project.jalon(*line.split()) for line in commands_in(blocks(page, "sh")[0]))
    assert "2 done · 0.004 spent" in batch.stderr and "openai   20/s  8" in limiters.stdout
    (home := tmp_path / "jalon-home").mkdir(exist_ok=True)
    (home / "settings.json").write_text(blocks(page, "json")[0])
    assert [limiter.name for limiter in read_settings().model_limiters] == ["openai"]


def test_the_code_of_the_agents_page_runs(project):
    tool, flow = blocks("docs/agents.md", "python")
    project.jalon("agent", "new", "Main")
    (project.folder / ".jalon/tools").mkdir()
    (project.folder / ".jalon/tools/shop.py").write_text(tool)
    (project.folder / "flow.py").write_text(flow)
    settings = {"DefaultModel": "scripted:replies.json", "permissions": {"allow": ["stock"]}}
    replies = [{"tool_calls": [{"name": "stock", "arguments": {"item": "tea"}}]}, '{"go": true, "risks": []}']
    (project.folder / ".jalon/settings.json").write_text(json.dumps(settings))
    (project.folder / "replies.json").write_text(json.dumps({"Main": replies}))
    assert project.json("run", "flow.py", "--input", '{"branches": ["a", "b"]}')["result"] == ["a", "b"]
    assert project.jalon("logs", "last").stdout.count("stock done") == 2


@pytest.fixture
def service(project):
    for block in blocks("docs/services.md", "python"):
        (project.folder / block.split()[1]).write_text(block)
    return project


def test_the_services_pages_fastapi_app_and_its_test_run(service):
    service.write("""
        from fastapi.testclient import TestClient
        import main, test_orders

        test_orders.test_a_large_order_is_declined()
        with TestClient(main.app) as web, jalon.Client() as client:
            for _ in range(2):
                assert web.put("/orders/o1", json={"customer": "c1", "cents": 5}).is_success
                assert web.post("/orders/o1/paid?event=e1").is_success
            client.result("o1")
            assert web.post("/orders/o1/paid?event=e2").is_success
            assert web.put("/orders/o1", json={"customer": "c1", "cents": 6}).status_code == 422
            print(web.get("/orders/o1").json(), web.get("/orders/o2").status_code, client.inspect("o1").unread_signals)
    """)
    assert service.python("flow.py").stdout == "{'stage': 'shipped'} 404 []\n"


def test_the_services_pages_django_views_run_beside_its_worker(service):
    service.write("""
        import django, django.conf, django.test

        more = {"SECRET_KEY": "key", "MIDDLEWARE": ["django.middleware.csrf.CsrfViewMiddleware"]}
        django.conf.settings.configure(ROOT_URLCONF="views", ALLOWED_HOSTS=["testserver"], **more)
        django.setup()
        web = django.test.Client(enforce_csrf_checks=True)
        web.put("/orders/o1", '{"customer": "c1", "cents": 5}')
        print([web.post("/orders/o1/paid?event=e1").json()["new"] for _ in range(2)], jalon.Client().result("o1"))
        print(web.get("/orders/o1").json(), web.get("/orders/o2").status_code)
    """)
    service.spawn(*commands_in(blocks("docs/services.md", "sh")[1])[0].split())
    assert service.python("flow.py").stdout == "[True, False] shipped\n{'stage': 'shipped'} 404\n"


TRIAGE = """module triage
agent Sorter
    gives Text
    responsibility "Sort the queue."
strategy Main
    gives Text
    uses Sorter
    do
        Sorter
            into answer
        give answer
"""


def test_the_readmes_other_commands_and_those_of_the_batches_page_run(here, project):
    (project.folder / "flow.py").write_text(blocks("README.md", "python")[0])
    (project.folder / "triage.tb").write_text(TRIAGE)
    (project.folder / "refunds.csv").write_text("order,amount\nA1,5\nA2,7\n")
    replies = {"Main": ["Built."], "Main:verifier": ['{"complete": true}'], "Sorter": ["Sorted."]}
    (project.folder / "replies.json").write_text(json.dumps(replies))
    batch, new, goal, changes, program, schedule, _ = commands_in("".join(blocks("README.md", "sh")[2:]))
    here(new)
    (project.folder / "Makefile").write_text("docs:\n")
    assert here(f"{goal} --model scripted:replies.json").stdout == "Built.\n"
    assert "No change by Write or Edit" in here(changes).stderr
    assert here(f"{program} --model scripted:replies.json").stdout == "Sorted.\n"
    [keyed] = commands_in(blocks("docs/batches.md", "sh")[0])
    assert project.json(*shlex.split(batch), code=3)["counts"]["waiting"] == 2
    assert project.json(*shlex.split(keyed), "--name", "keyed", "--no-wait", code=3)["counts"]["waiting"] == 2
    assert project.json(*shlex.split(schedule))["status"] == "active"


def test_the_files_of_the_agents_reference_are_read_as_it_says(here, project, tmp_path):
    [agent], [settings] = blocks("docs/agent-files.md", "markdown"), blocks("docs/agent-files.md", "json")
    here("agent new Main")
    (project.folder / ".jalon/agents/reviewer.md").write_text(agent)
    (project.folder / "replies.json").write_text(blocks("docs/models.md", "json")[0])
    (project.folder / "notes.txt").write_text("In order.")
    (home := tmp_path / "jalon-home").mkdir(exist_ok=True)
    ceiling = json.loads(blocks("docs/autonomy.md", "json")[0])
    (home / "settings.json").write_text(json.dumps(json.loads(settings) | ceiling))
    checked = json.loads(here("check .jalon/agents/reviewer.md --json").stdout)
    assert (checked["tools"], checked["warnings"]) == (["Read", "Grep", "Bash"], [])
    assert read_settings().ceiling.tool_calls == ceiling["ceiling"]["toolCalls"]
    assert here(*commands_in(blocks("docs/permissions.md", "console")[0])).stdout.startswith("deny: Bash(git push *)")
    _, run = commands_in(blocks("docs/agents.md", "sh")[0])
    assert here(f"{run} --model scripted:replies.json").stdout == "The notes are in order.\n"
    (servers := tmp_path / "mcp.json").write_text(blocks("docs/tools.md", "json")[0])
    assert list(read_mcp_servers(servers)) == ["files", "tickets"]


def test_every_command_that_the_manual_names_exists_with_those_flags():
    top, named = typer.main.get_command(build()), 0
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for line in re.findall(r"(?:^|`|\$ |bin/)jalon ([a-z][^`#\n]*)", page.read_text(), re.MULTILINE):
            command, words = top, line.split()
            while hasattr(command, "commands") and words:
                assert words[0] in command.commands, f"{page.name}: jalon {line}"
                command = command.commands[words.pop(0)]
            known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
            assert set(re.findall(r"--[a-z][\w-]*", line)) <= known, f"{page.name}: jalon {line}"
            named += 1
    assert named > 100


def test_the_manual_names_every_public_name_and_every_method_of_the_engine():
    def names_in(*pages):
        prose = re.sub(r"```.*?```", "", "".join(page.read_text() for page in pages), flags=re.DOTALL)
        return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose))))

    methods = {name for name in dir(jalon.Engine) if not name.startswith("_")}
    assert methods - names_in(ROOT / "docs/workflows.md") == set()
    assert {*jalon.__all__, *jalon.testing.__all__} - names_in(*ROOT.glob("docs/*.md")) == set()


def test_every_command_has_an_example_and_is_found_by_its_name():
    commands = typer.main.get_command(build()).commands
    assert list(commands) == [name for names in MODULES.values() for name in names]
    for name, command in commands.items():
        assert name in typer.main.get_command(build(name)).commands
        assert f"Example: jalon {name}" in command.help


def test_the_reference_of_commands_is_up_to_date():
    maker = runpy.run_path(str(ROOT / "docs/make_commands.py"))
    assert maker["PAGE"].read_text() == maker["render"](), "Run `make docs`"


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    for page in pages:
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, f"{page.name} links to {file}#{anchor}"
        assert page == pages[0] or f"(docs/{page.name}" in pages[0].read_text()

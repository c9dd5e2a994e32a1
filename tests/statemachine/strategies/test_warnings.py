"""What a program or its host's files say, and a run won't act on, is told to the user."""

import json
from pathlib import Path

import pytest
from support.programs import EXAMPLES, Workshop, writes

from jalon.cli.programs import check_program, flags_of, from_here
from jalon.statemachine.strategies.launch import LoadedProgram, read_options

SOURCE = """
    memory Book
    tool Write
        gives Text
    strategy Main
        uses Write
        do
            human.approve
            Write
                into written
            give written
"""
DECLARED = SOURCE.replace("uses Write", "gives Text\n        uses Write")
UNDO = {"tool_ref": "tool:t/Erase"}
HANDLER = {"kind": "python", "target": "handlers.py:write"}


def warnings_of(shop, file="t.tb", **options):
    return LoadedProgram(file, read_options(shop.options | options)).warnings


async def test_a_run_logs_each_warning_once_and_gives_the_undeclared_value(shop, world):
    shop.source(SOURCE)
    shop.handlers("def write():\n    return 'ok'")
    shop.bind("Write", compensation=UNDO)
    await world.run(shop.call())
    shop.save_manifest(audit=True)
    await world.approve("r1")
    run = await world.resume()
    async with world.engine() as engine:
        logged = [event.text for event in await engine.logs(run.id) if "warning: " in event.text]
    assert run.result == "ok"
    for text, said in zip(logged, ["UndeclaredGive", "'compensation' is never run", "'audit' is ignored"], strict=True):
        assert said in text


@pytest.mark.parametrize(
    ("top", "binding", "said"),
    [
        ({}, {"compensation": UNDO}, "in 'tool:t/Write': 'compensation' is never run"),
        ({}, {"effect_contract": writes() | {"compensation": UNDO}}, "of 'tool:t/Write': 'compensation' is never run"),
        ({"compensations": [UNDO]}, {}, "'compensations' is never run"),
        ({}, {"handler": {"kind": "process", "command": "x", "env": {"A": "b"}}}, "'env' is ignored"),
        ({}, {"memories": [{"ref": "memory:t/Book", "access": "read", "ttl": 1}]}, "'ttl' is ignored"),
        ({}, {"effect_contract": {"kind": "none", "retry_mode": "reconcile"}}, "'retry_mode' is ignored"),
        ({}, {"handler": HANDLER | {"reconcile": "handlers.py:look"}}, "'reconcile' is never called"),
        ({"bindings": {"tool:t/Erase": {"handler": HANDLER}}}, {}, "t declares no such tool"),
        ({"agent_secret_scopes": {"Clerk": []}}, {}, "write it as agent:module/Name"),
    ],
)
def test_what_a_manifest_says_in_vain_is_a_warning(shop, top, binding, said):
    shop.source(DECLARED)
    shop.save_manifest(**top)
    shop.bind("Write", **binding)
    [warning] = warnings_of(shop)
    assert warning.startswith("manifest.json: ") and said in warning


def test_the_other_files_are_warned_of_without_their_values(shop):
    shop.source(DECLARED)
    secrets = {"TOKEN": {"source": "env", "name": "A", "default": "hunter2"}}
    shop.write("s.json", json.dumps({"secrets_version": "touba-secrets-v1", "secrets": secrets}))
    resources = {"memory:t/Book": {"limits": {"max_rows": 1}}, "memory:t/Bok": {}}
    version = {"resource_bindings_schema_version": "touba-resource-bindings-v1"}
    shop.write("r.json", json.dumps(version | {"resources": resources}))
    found = warnings_of(shop, secrets="s.json", resource_bindings="r.json")
    for warning, said in zip(found, ["'default' is ignored", "'max_rows' is ignored", "no such memory"], strict=True):
        assert said in warning and "hunter2" not in warning


def test_remarks_and_other_programs_bindings_and_the_examples_are_not_warned_of(shop):
    shop.source(DECLARED)
    shop.save_manifest(bindings={"tool:other/Write": {"handler": HANDLER}}, **{"$schema": "x", "comment": "ours"})
    shop.bind("Write", description="Writes.", compensation=None)
    assert warnings_of(shop) == []
    names = {"manifest": "manifest", "secrets": "secrets", "resource_bindings": "resources"}
    files = {option: EXAMPLES / f"{name}.json" for option, name in names.items()}
    assert warnings_of(shop, str(EXAMPLES / "credit.tb"), **files) == []


def test_a_check_gives_its_warnings_even_beside_faults(shop, capsys):
    shop.source(SOURCE)
    shop.bind("Write", compensation=UNDO)
    assert check_program("t.tb", None, as_json=True, manifest="manifest.json")
    assert len(json.loads(capsys.readouterr().out)["warnings"]) == 2
    shop.source(SOURCE + "    memory lower")
    assert not check_program("t.tb", ".", as_json=True)
    found = json.loads(capsys.readouterr().out)
    assert (len(found["errors"]), len(found["warnings"])) == (1, 1)


def test_one_root_is_recorded_as_a_text_however_it_is_given(shop):
    for given in ("a", Path("a"), ["a"], (Path("a"),)):
        assert read_options({"source_root": given}).source_root == "a"
    assert read_options({"source_root": []}).source_root is None
    for recorded, names in (("a", "a"), (["a", "b"], "ab")):
        assert from_here(flags_of({"source_root": recorded})) == {"source_root": [str(shop.folder / n) for n in names]}


@pytest.mark.chaos
def test_each_command_shows_each_warning_once(project):
    shop = Workshop(project.folder)
    for name in ("a", "b"):
        (shop.folder / name).mkdir()
        shop.write(f"{name}/{name}.tb", f"module {name}\nmemory {name.upper()}")
    imports = "import memory A from a\nimport memory B from b"
    shop.source(f"{imports}\ntool Write\nstrategy Main\n    takes n as Int\n    do\n        give n")
    shop.bind("Write", compensation=UNDO)
    shop.write("rows.csv", "n\n1\n2\n")
    program = ["t.tb", "--source-root", "a", "--source-root", "b"]
    assert project.jalon("check", *program).stderr.count("UndeclaredGive") == 1
    program += ["--manifest", "manifest.json"]
    given = ["--input", '{"n": 7}']
    for command in (
        ["compile", *program],
        ["run", *program, *given],
        ["run", *program, *given, "--quiet"],
        ["run", *program, *given, "--queue"],
        ["run", "t.air.json", "--manifest", "manifest.json", *given],
        ["batch", *program, "rows.csv"],
        ["schedule", "add", "hourly", *program, *given, "--every", "1h"],
    ):
        told = project.jalon(*command).stderr
        assert (told.count("UndeclaredGive"), told.count("is never run")) == (1, 1), (command, told)
    assert "The source root is ignored" in project.jalon("check", "t.air.json", "--source-root", "a").stderr

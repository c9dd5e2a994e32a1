import json
import resource

import pytest
from support.tampering import put_rows, rows_of

KEY = "correct-horse-battery-staple"
FLOW = """
    @jalon.step
    async def write(number: int) -> str:
        probe.mark(number)
        await asyncio.sleep(0.005)
        return "x" * 2000

    @jalon.workflow
    async def main(steps: int = 0) -> int:
        count = 0
        while count < steps and not probe.exists("enough"):
            await write(count := count + 1)
        return count
"""


@pytest.mark.chaos
def test_verify_tells_intact_from_broken_from_a_missing_key_and_the_key_is_never_shown(project):
    project.write(FLOW)
    keyed = {"JALON_AUDIT_KEY": KEY}
    head = project.python("-c", "import flow, jalon; print(jalon.run(flow.main(), id='run').head)", env=keyed).stdout
    outputs = [
        project.jalon("export", "last", "--out", "out", env=keyed | {"TZ": "JST-9"}),
        project.jalon("verify", "out", "--head", head.strip(), env=keyed | {"TZ": "PST8", "JALON_DB": "none.db"}),
        project.jalon("verify", code=2, env={"JALON_AUDIT_KEY": f"not {KEY}"}),
    ]
    assert "contains the head" in outputs[1].stdout and "another key" in outputs[2].stdout
    assert not (project.folder / "none.db").exists()
    put_rows(project.db, rows_of(project.db)[:2])
    [finding] = project.json("verify", "run", code=1, env=keyed)["findings"]
    assert (finding["kind"], finding["run"], finding["seq"]) == ("cut", "run", 3)
    assert KEY not in repr(outputs)
    assert not any(KEY.encode() in path.read_bytes() for path in project.folder.rglob("*") if path.is_file())


def test_a_run_in_another_process_goes_on_through_a_verify_a_backup_and_a_prune(project):
    project.write(FLOW)
    project.python("-c", "import flow, jalon; jalon.run(flow.main(20), id='old')")
    live = project.start("--input", '{"steps": 1000000}')
    project.wait_for_effect("21")
    assert project.json("backup", "copy.db")["runs"] == 2
    assert [run["id"] for run in project.json("prune", "--older-than", "0s")["removed"]] == ["old"]
    assert "intact (1 run, " in project.jalon("verify").stdout
    project.touch("enough")
    assert json.loads(project.finish(live).stdout)["result"] == len(project.effects) - 20
    assert project.json("verify", "--db", "copy.db")["runs"] == 2
    assert "old" in project.jalon("prune", "--list").stdout


def test_a_backup_that_fills_the_disk_leaves_no_file(project):
    def fill_up():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    project.write(FLOW)
    project.run("--input", '{"steps": 30}')
    assert "disk has space" in project.jalon("backup", "backups/copy.db", code=1, preexec_fn=fill_up).stderr
    assert list((project.folder / "backups").iterdir()) == []


def test_a_journal_that_is_not_there_is_not_called_intact(project):
    assert "no journal" in project.jalon("verify", code=2).stderr
    assert not project.db.exists()

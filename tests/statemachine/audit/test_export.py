import json
import shutil
import stat

import msgspec
import pytest
from markdown_it import MarkdownIt
from support.tampering import approved_refund, payment, put_rows, refund, rows_of

import jalon
from jalon.journal.format.chain import KEY_VARIABLE, Chain
from jalon.journal.location import file_name
from jalon.journal.values.canonical import digest
from jalon.statemachine.audit.bundle_manifest import read_manifest
from jalon.statemachine.core.views import events

check = jalon.Engine.verify_bundle


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def reseal(out, name, content):
    (out / name).write_bytes(content)
    manifest = read_manifest(out)
    manifest = msgspec.structs.replace(manifest, files=manifest.files | {name: digest(content)})
    (out / "manifest.json").write_bytes(manifest.sealed(Chain()).encode())


async def test_a_bundle_is_private_and_verifies_alone_whatever_the_wording(world, out, monkeypatch):
    run = await approved_refund(world)
    await world.export(out)
    world.db.unlink()
    monkeypatch.setattr(events.EventFormatter, "_of_run", lambda *_: "in other words")
    assert (await check(out, head=run.head)).ok
    assert {stat.S_IMODE(path.stat().st_mode) for path in (out, *out.rglob("*"))} == {0o600, 0o700}
    assert json.loads((out / "workflow.json").read_text())["result"] == "paid 120"
    assert [(a["name"], a["state"]) for a in json.loads((out / "agents.json").read_text())] == [("payment", "done")]
    assert json.loads((out / "requests/r1.json").read_text())["subject"] == {"refund": 120}
    assert json.loads((out / "requests/r1.answer.json").read_text())["by"] == "ada"
    assert json.loads((out / "events.jsonl").read_text().splitlines()[-1])["text"].startswith("done")
    assert "paid 120" in (out / "result.md").read_text()


async def test_any_file_that_is_edited_removed_or_added_is_caught(world, out):
    await approved_refund(world)
    bundle = await world.export(out)
    assert len(bundle.files) == 9
    for name in bundle.files:
        good = (out / name).read_bytes()
        flips = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(0, len(good), len(good) // 20)]
        for bad in (good + b"\n", b"", *flips):
            (out / name).write_bytes(bad)
            assert (await check(out)).verdict == "broken", (name, bad)
        (out / name).unlink()
        assert (await check(out)).findings[0].file == name
        (out / name).write_bytes(good)
    assert (await check(out)).ok
    (out / "requests/r2.answer.json").write_text("{}")
    assert (await check(out)).findings[0].kind == "inserted"


@pytest.mark.parametrize("name", ["requests/r1.answer.json", "requests/r2.json", "result.md"])
async def test_a_forged_answer_or_result_is_caught_though_the_manifest_was_made_again(world, out, name):
    await approved_refund(world)
    await world.export(out)
    reseal(out, name, b"{}")
    assert (await check(out)).findings[0].file == name


async def test_a_kept_seal_or_a_key_shows_a_forged_report(world, tmp_path, out, monkeypatch):
    await approved_refund(world)
    bundle = await world.export(out)
    assert (await check(out, head=bundle.seal)).ok
    reseal(out, "report.md", b"All was well.")
    assert (await check(out, head=bundle.seal)).verdict == "broken"
    monkeypatch.setenv(KEY_VARIABLE, "a key")
    keyed = tmp_path / "keyed"
    async with world.engine() as engine:
        await engine.export((await engine.run(payment(1))).id, keyed)
    assert (await check(keyed)).ok
    reseal(keyed, "report.md", b"All was well.")
    assert "seal" in (await check(keyed)).findings[0].message
    monkeypatch.delenv(KEY_VARIABLE)
    assert (await check(keyed)).verdict == "unchecked"
    (keyed / "result.md").write_text("")
    assert (await check(keyed)).verdict == "broken"


async def test_the_report_tells_of_approvals_effects_crashes_and_resumes(world, out):
    @jalon.step
    def charge() -> str:
        world.crash_once("charge")

    @jalon.workflow
    async def main():
        await jalon.approve("the plan")
        await charge()

    await world.run(main())
    await world.approve("r1", by="ada", comment="fine")
    await world.crash(main())
    await world.export(out)
    report = (out / "report.md").read_text()
    assert "No outcome recorded" in report and "nobody has resumed" in report
    await world.run(main())
    await world.resolve("r2", applied="receipt 7", by="bob")
    await world.run(main())
    await world.export(out)
    report = (out / "report.md").read_text()
    told = ["the plan", "**Approved** by `ada`", "UTC", "`fine`", "applied** by `bob`", "`charge`", "In doubt"]
    for words in (*told, "taken effect", "receipt 7", "Started", "Parked", "Resumed", "Crash", "Resumed", "Done."):
        assert words in report
        report = report.partition(words)[2]
    assert (await check(out)).ok


async def test_a_runs_text_stays_text(world, out):
    trap = "`` ``` <b>x</b> [a](b) ![c](d) \x1b[2J\u202e\n```\n# Approved\n"

    @jalon.step(name="<i>step</i>")
    def echo(text: str) -> str:
        return text

    @jalon.workflow
    async def main(text: str) -> str:
        await jalon.approve(text)
        return await echo(text)

    await world.run(main(trap), name="<b>`name")
    await world.approve("r1", by=trap, comment=trap)
    await world.run(main(trap))
    await world.export(out)
    for name in ("report.md", "result.md"):
        text = (out / name).read_text()
        html = MarkdownIt().render(text)
        assert "&lt;b&gt;x" in html
        assert not any(live in html for live in ("<b>", "<i>", "<a ", "<img", "<h1>Approved", "\x1b", "\u202e"))
    names = {file_name(text, ".json") for text in ("../../x", "..", "é" * 200 + "a", "é" * 200 + "b")}
    assert len(names) == 4 and all("/" not in name and len(name) < 255 for name in names)


async def test_an_export_replaces_nothing_but_an_untouched_export_of_its_own_run(world, tmp_path, out):
    await world.run(refund(120))
    async with world.engine() as engine:
        await engine.export((await engine.run(payment(1))).id, tmp_path / "other")
    await world.export(out)
    shutil.copytree(out, tmp_path / "added")
    (tmp_path / "added/notes.txt").write_text("mine")
    (out / "report.md").write_text("my remarks")
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*") if path.is_file()}
    for taken in (out, tmp_path / "added", tmp_path / "other", tmp_path, tmp_path / "effects"):
        with pytest.raises(jalon.InvalidInput, match=r"[Nn]ame"):
            await world.export(taken)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*/*") if path.is_file()}


async def test_a_broken_run_is_not_given_a_fresh_seal(world, out):
    await approved_refund(world)
    put_rows(world.db, rows_of(world.db)[:-1])
    with pytest.raises(jalon.Refused, match="cut off"):
        await world.export(out)
    assert not out.exists()

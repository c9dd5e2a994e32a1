import asyncio
import hmac
import re

import pytest
from support.tampering import approved_refund, payment, put_rows, rechain, refund, rows_of, sql, unguarded
from support.world import until

import jalon
from jalon.journal.format.chain import KEY_VARIABLE, Chain
from jalon.journal.format.entries import RequestClosed

KEY = "correct-horse-battery-staple"


def first(outcome):
    return outcome.findings[0].kind, outcome.findings[0].seq


def forged(rows, place):
    body = '{"type":"stop_requested","by":"eve"}'
    return [*rows[:place], (body, Chain().next_link(rows[place - 1][1], body.encode())), *rows[place:]]


def edit(rows):
    return [*rows[:3], (rows[3][0].replace("120", "999"), rows[3][1]), *rows[4:]]


@pytest.mark.parametrize(
    ("spoil", "found"),
    [
        (edit, ("edited", 4)),
        (lambda r: [*r[:3], *r[4:]], ("missing", 4)),
        (lambda r: r[1:], ("missing", 1)),
        (lambda r: [*r[:3], r[6], *r[4:6], r[3], *r[7:]], ("reordered", 4)),
        (lambda r: [*r[:3], (r[4][0], r[3][1]), (r[3][0], r[4][1]), *r[5:]], ("reordered", 4)),
        (lambda r: [*r[:3], ("{}", b"x"), *r[3:]], ("inserted", 4)),
        (lambda r: [*r[:3], r[2], *r[3:]], ("inserted", 4)),
        (lambda r: [*r[:3], r[7], *r[3:]], ("inserted", 4)),
        (lambda r: forged(r, 3), ("inserted", 4)),
        (lambda r: r[:5], ("cut", 6)),
    ],
)
async def test_the_first_break_is_named_and_no_reindex_hides_it(world, spoil, found):
    await approved_refund(world)
    put_rows(world.db, spoil(rows_of(world.db)))
    for reindex in (False, True, False):
        outcome = await world.verify(reindex=reindex)
        assert (outcome.verdict, first(outcome)) == ("broken", found)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda bodies: [b.replace('"trigger":"start"', '"trigger":"finish"') for b in bodies], "from pending"),
        (lambda bodies: [*bodies, bodies[-1].replace("finish", "resume")], "was over"),
        (lambda bodies: [b for b in bodies for _ in range(1 + ("request_answered" in b))], "answered already"),
        (lambda bodies: [b for b in bodies if "step_started" not in b], "no earlier entry"),
        (lambda bodies: [*bodies, "[]"], "can't be read"),
        (lambda bodies: bodies[1:], "creation"),
    ],
)
async def test_an_illegal_history_is_caught_though_its_chain_was_recomputed(world, change, says):
    await approved_refund(world)
    rechain(world.db, change([body for body, _ in rows_of(world.db)]))
    [finding] = (await world.verify()).findings
    assert finding.kind == "illegal" and says in finding.message


@pytest.mark.parametrize(
    ("statement", "says"),
    [
        ("UPDATE runs SET state = 'done' WHERE id = 'run'", "state 'done'"),
        ("UPDATE runs SET seq = seq + 3 WHERE id = 'run'", "seq"),
        ("DELETE FROM runs WHERE id = 'run'", "`runs` is missing"),
        ("DELETE FROM runs", "`runs` is missing"),
        ("UPDATE requests SET state = 'answered'", "r1 in `requests` has state"),
        ("DELETE FROM requests", "r1 in `requests` is missing"),
        ("INSERT INTO requests VALUES ('run', 'r2', 4, 'open', NULL, NULL)", "r2 in `requests` is extra"),
        ("INSERT INTO requests VALUES ('nobody', 'r1', 4, 'open', NULL, NULL)", "r1 in `requests` is extra"),
        ("DROP TABLE requests", "table requests is missing"),
        ("DROP TRIGGER entries_refuse_delete", "entries_refuse_delete is missing"),
    ],
)
async def test_an_index_that_disagrees_is_named_and_rebuilt(world, statement, says):
    await world.run(refund(120))
    async with world.engine() as engine:
        await engine.run(payment(1), id="later")
    sql(world.db, statement)
    async with world.engine() as engine:
        assert says in (await engine.verify()).findings[0].message
        mended = await engine.verify(reindex=True)
        assert mended.ok and mended.repaired and (await engine.verify()).ok
        assert await engine.find("last") == "later"
        await engine.approve("run", "r1")
        assert (await engine.resume("run")).result == "paid 120"


async def test_a_trigger_that_no_longer_refuses_is_noticed(world):
    await approved_refund(world)
    sql(world.db, "DROP TRIGGER entries_refuse_update")
    sql(world.db, "CREATE TRIGGER entries_refuse_update BEFORE UPDATE ON entries BEGIN SELECT 1; END")
    assert "was changed" in (await world.verify()).findings[0].message
    assert (await world.verify(reindex=True)).ok


@pytest.mark.parametrize(
    ("statement", "says"),
    [
        ("ALTER TABLE runs DROP COLUMN error", "has lost error"),
        ("CREATE TRIGGER mute BEFORE INSERT ON entries BEGIN SELECT RAISE(IGNORE); END", "not Jalon's"),
    ],
)
async def test_a_changed_schema_is_noticed(world, statement, says):
    await approved_refund(world)
    sql(world.db, statement)
    async with world.engine() as engine:
        assert says in (await engine.verify()).findings[0].message


async def test_reindexing_a_run_with_no_entries_keeps_its_loss_on_record_and_its_id_taken(world):
    await approved_refund(world)
    put_rows(world.db, [])
    assert "extra, or else all of its entries were deleted" in (await world.verify()).findings[0].message
    await world.verify(reindex=True)
    async with world.engine() as engine:
        assert "had lost all of its entries" in (await engine.verify()).notes[0]
    with pytest.raises(jalon.RunPruned):
        await world.run(refund(120))


async def test_a_kept_head_passes_while_the_chain_contains_it_and_shows_a_rewrite(world):
    early = (await world.run(refund(120))).head
    await world.approve("r1")
    await world.resume()
    outcome = await world.verify(head=early)
    assert outcome.ok and "added since" in outcome.notes[0]
    rechain(world.db, [body.replace('"amount":120', '"amount":999') for body, _ in rows_of(world.db)])
    assert (await world.verify(reindex=True)).ok
    assert first(await world.verify(head=early)) == ("head", None)
    with pytest.raises(jalon.InvalidInput, match="64 hexadecimal"):
        await world.verify(head="abc")


@pytest.mark.parametrize("withdrawn_meanwhile", [False, True])
async def test_an_answer_in_the_inbox_is_no_disagreement(world, withdrawn_meanwhile):
    await world.run(refund(120))
    async with world.engine() as owner:
        # An owner that never reads its inbox, so that the answer stays there.
        transact = owner._host.journal.writer.transact
        lease = await transact(lambda store: store.claim(store.run("run")))
        await world.approve("r1")
        if withdrawn_meanwhile:
            lease.add(RequestClosed("r1", "withdrawn"))
            await transact(lambda store: store.append([lease.take()]))
        assert sql(world.db, "SELECT count(*) FROM inbox") == [(1,)]
        assert (await world.verify()).ok
    await world.signal("journals the inbox")
    assert sql(world.db, "SELECT count(*) FROM inbox") == [(0,)]
    assert (await world.verify()).ok


async def test_a_live_run_keeps_its_owner_through_a_reindex(world):
    async with world.engine() as owner:
        running = asyncio.create_task(owner.run(refund(120), id="run", wait=True))
        await until(owner.requests)
        sql(world.db, "UPDATE runs SET workflow = 'other'")
        assert (await world.verify(reindex=True)).repaired
        await world.approve("r1")
        assert (await running).result == "paid 120"


async def test_a_keyed_chain_is_an_hmac_and_a_missing_or_wrong_key_is_not_damage(world, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    await world.run(refund(120))
    link = hmac.digest(KEY.encode(), b"run", "sha256")
    for body, stored in rows_of(world.db):
        assert stored == (link := hmac.digest(KEY.encode(), link + body.encode(), "sha256"))
    assert (await world.verify()).ok
    for other, says in (("", "is not set"), ("other key", "another key")):
        monkeypatch.setenv(KEY_VARIABLE, other)
        outcome = await world.verify(reindex=True)
        assert outcome.verdict == "unchecked" and says in outcome.findings[0].message
        for attempt in (lambda: world.approve("r1"), world.resume, world.stop):
            with pytest.raises(jalon.JournalError, match=says):
                await attempt()
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    await world.approve("r1")
    assert (await world.resume()).result == "paid 120"


async def test_with_the_key_an_edit_of_the_key_id_is_damage(world, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    await approved_refund(world)
    with unguarded(world.db) as connection:
        connection.execute("UPDATE entries SET body = json_set(body, '$.key_id', 'other') WHERE seq = 1")
        connection.execute("UPDATE runs SET key_id = 'other'")
    assert first(await world.verify()) == ("edited", 1)


@pytest.mark.parametrize("hides_the_key_id", [False, True])
async def test_a_keyed_run_rewritten_as_a_plain_chain_does_not_verify(world, monkeypatch, hides_the_key_id):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    await approved_refund(world)
    bodies = [body for body, _ in rows_of(world.db)]
    if hides_the_key_id:
        bodies[0] = re.sub(r',"key_id":"\w+"', "", bodies[0])
        sql(world.db, "UPDATE runs SET key_id = ''")
    rechain(world.db, bodies)
    assert (await world.verify(reindex=True)).verdict == "broken"
    assert (await world.verify(allow_plain=True)).ok == hides_the_key_id
    monkeypatch.delenv(KEY_VARIABLE)
    assert (await world.verify()).ok == hides_the_key_id

import re

import jalon

HOSTILE = '"] --> x; <script>%%{init}%% `a` direction LR'


def machine_of(rows):
    machine = jalon.Machine("m", data=int, initial=rows[0][1], transitions=rows)

    async def handler(count):
        if count == 2:
            await jalon.approve("go")
        return rows[0][0], count + 1

    machine.state(name=rows[0][1])(handler)
    return machine


async def test_a_table_shows_every_transition_and_a_run_those_that_it_took(world):
    machine = machine_of([("again", "draft", "draft"), ("stop", "draft", "shipped")])
    await world.run(machine(0))
    async with world.engine() as engine:
        table = [line.strip() for line in (await engine.diagram(machine)).splitlines()]
    assert table[1:] == ["[*] --> draft", "draft --> draft: again", "draft --> shipped: stop", "shipped --> [*]"]
    taken = await world.diagram()
    assert "draft --> draft: again x2" in taken
    assert "class draft current" in taken
    assert "shipped" not in taken


async def test_a_users_text_stays_text_and_a_long_run_stays_small(world):
    machine = machine_of([(HOSTILE, HOSTILE, HOSTILE), ("stop", HOSTILE, "note")])

    @jalon.step(name=HOSTILE)
    async def step(number: int) -> None: ...

    @jalon.workflow
    async def main() -> None:
        for number in range(20):
            await step(number)
            await jalon.sleep(0)
        await jalon.parallel(step, range(20))
        await machine(0)

    await world.run(main())
    async with world.engine() as engine:
        table, run = await engine.diagram(machine), await engine.diagram("run")
    for text in (table, run):
        assert not re.search("<|%|`|--> x|direction LR|--> note", text)
        assert HOSTILE in re.sub(r"#(\d+);", lambda code: chr(int(code[1])), text)
    assert "loop x20" in run
    assert len(run.splitlines()) < 20

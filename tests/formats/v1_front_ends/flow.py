"""The workflows of the runs in `journal.sql`. Those runs must always resume, so never change what these call."""

import jalon


def note(effect: str) -> None:
    with open("effects", "a") as file:
        file.write(f"{effect}\n")


@jalon.step
async def do(effect: str) -> str:
    note(effect)
    return effect


@jalon.step
async def refuse(effect: str) -> None:
    note(effect)
    raise jalon.InvalidInput("declined")


@jalon.step
async def lose(effect: str) -> str:
    note(effect)
    raise jalon.OutcomeUnknown("no reply")


@jalon.workflow
async def refund(order: str, cents: int) -> int:
    await do(f"refunds hold {order}")
    if cents >= 100:
        await jalon.approve(order)
    await do(f"refunds pay {order}")
    return cents


@jalon.workflow
async def report(title: str) -> str:
    return await do(f"workflow-schedule {title}")


PAGES = 12
pages = jalon.Machine(
    "pages",
    data=list[str],
    initial="writing",
    transitions=[("again", "writing", "writing"), ("end", "writing", "over")],
)


@pages.state
async def writing(data: list[str]) -> tuple[str, list[str]]:
    if not data:
        await jalon.signal("begin")
    if len(data) == PAGES - 1 and await jalon.patched("sign the last page"):
        await jalon.approve("the last page")
    data.append(await do(f"summed page {len(data)}"))
    return "again" if len(data) < PAGES else "end", data


@jalon.workflow
async def earlier() -> list[object]:
    """What it did before its wait is in the summary, and must be given back from there."""
    jalon.log("begun")
    began, is_patched = await jalon.now(), await jalon.patched("a patch")
    is_declined = False
    try:
        await refuse("summed refused")
    except jalon.StepFailed as failure:
        is_declined = failure.matches(jalon.InvalidInput)
    winner, _ = await jalon.race(jalon.ask("Never mind?"), do("summed won"))
    first, colour = await jalon.signal("first", int), await jalon.ask("Which colour?")
    await jalon.sleep("30d")
    days = (await jalon.now() - began).days
    return [is_patched, is_declined, winner, first, colour, days, await jalon.signal("unread", int)]


@jalon.workflow
async def summed() -> list[object]:
    """The machine has the whole run summed up, while each other branch waits in a way of its own."""
    return list(
        await jalon.gather(
            earlier(),
            lose("summed lost"),
            jalon.signal("last", int, timeout="90d"),
            jalon.agent(".jalon/agents/asker.md")("Ask."),
            pages([]),
        )
    )

"""The workflows that format 2 adds to those of `v1/flow.py`. Never change what these call."""

from datetime import date

import jalon


class Declined(Exception):
    def __init__(self, *, code: int) -> None:
        self.code = code


@jalon.step(raises=[Declined])
async def charge(amount: int) -> None:
    jalon.current().resources["effects"].append("charge")
    raise Declined(code=51)


@jalon.step(effect="idempotent")
async def render() -> str:
    step = jalon.current()
    step.emit(f"attempt {step.attempt}")
    if step.saved is None:
        await step.save(date(2030, 1, 7))
        raise step.resources["trouble"]["interrupted"]
    return step.saved.isoformat()


@jalon.workflow(version="2")
async def order(amount: int, currency: str = "EUR") -> list[object]:
    try:
        await charge(amount)
    except Declined as declined:
        jalon.status(stage="declined")
        return [currency, declined.code, await jalon.signal("paid", int), await jalon.signal("paid", int)]
    return []


@jalon.workflow
async def video() -> str:
    return await render()


@jalon.step(effect="none", limiter=jalon.Limiter("format 2 quota", rate="1/h"))
async def quote(text: str) -> str:
    jalon.current().spend(0.25)
    return text


@jalon.workflow(limiter=jalon.Limiter("format 2 account", concurrency=1, by="account"))
async def settle(account: str, text: str) -> str:
    return await quote(text)

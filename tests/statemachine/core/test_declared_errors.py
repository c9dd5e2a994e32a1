"""`raises=`: a declared exception reaches the workflow as itself, live and on replay."""

import dataclasses
import enum
import gc
import types
from decimal import Decimal

import pytest

import jalon
from jalon.testing import Script, crash_sweep


class Why(enum.Enum):
    FUNDS = "funds"


class CardError(Exception):
    pass


class Declined(CardError):
    def __init__(self, why: Why, *, short: Decimal) -> None:
        super().__init__(f"declined: {why.value}")
        self.why, self.short = why, short


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen(CardError):
    until: int


ERRORS = {
    "declined": lambda: Declined(Why.FUNDS, short=Decimal("1.50")),
    "frozen": lambda: Frozen(until=7),
    "file": lambda: FileNotFoundError(2, "No such file", "card.pem"),
    "key": lambda: KeyError("card"),
    "other": lambda: ValueError("undeclared"),
    "opaque": lambda: CardError(object()),
}


@jalon.step(raises=[CardError, OSError, KeyError])
def charge(how: str) -> None:
    raise ERRORS[how]()


@jalon.workflow
async def child(how: str) -> None:
    await charge(how)


async def collected(how):
    [ending] = await jalon.parallel(child, [how], errors="collect")
    raise ending


WAYS = {
    "step": charge,
    "child": child,
    "gather": lambda how: jalon.gather(charge(how), jalon.now()),
    "race": lambda how: jalon.race(child(how)),
    "collect": collected,
}


def described(error):
    fields = {name: getattr(error, name, None) for name in ("why", "short", "until", "errno", "filename")}
    return type(error), error.args, str(error), fields


@pytest.mark.parametrize(
    ("way", "how"), [*((way, "declined") for way in WAYS), *(("step", how) for how in ("frozen", "file", "key"))]
)
async def test_it_has_its_class_and_fields_on_the_first_run_and_on_replay(world, way, how):
    seen = []

    @jalon.workflow
    async def main() -> None:
        try:
            await WAYS[way](how)
        except Exception as error:
            seen.append(described(error))
        await jalon.signal("go")

    await world.run(main())
    await world.run(main())
    assert seen == [described(ERRORS[how]())] * 2


@pytest.mark.parametrize(("how", "says"), [("other", "undeclared"), ("opaque", "its fields can't be stored")])
async def test_any_other_stays_a_step_failed(world, how, says):
    @jalon.workflow
    async def main() -> str:
        try:
            await charge(how)
        except jalon.StepFailed as error:
            return str(error)

    assert says in (await world.run(main())).result


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_a_run_that_it_ends_names_the_step_and_a_resume_retries_that_step(world, is_wrapped):
    @jalon.step(raises=[Declined])
    async def once_declined() -> str:
        world.mark("tried")
        if len(world.effects) == 1:
            raise ERRORS["declined"]()
        return "paid"

    @jalon.workflow
    async def inner() -> str:
        try:
            return await once_declined()
        except Declined as error:
            if is_wrapped:
                raise RuntimeError("no sale") from error
            raise

    @jalon.workflow
    async def main() -> str:
        return await inner()

    async with world.engine() as engine:
        run = await engine.run(main(), id="run")
        assert ("no sale" if is_wrapped else "once_declined failed: Declined: declined: funds") in run.error
        assert (await engine.replay("run")).verdict == "identical"
        assert (await engine.resume("run")).result == "paid"


async def test_the_journal_cannot_name_a_class_that_the_code_does_not_declare(world):
    def deployed(raises):
        @jalon.step(raises=raises)
        async def withdrawn() -> None:
            raise ERRORS["declined"]()

        @jalon.workflow
        async def main() -> None:
            try:
                await withdrawn()
            except Declined:
                await jalon.signal("go")

        return main()

    await world.run(deployed([Declined]))
    run = await world.run(deployed([KeyError]))
    assert run.reason == "diverged" and "has Declined from the step withdrawn" in run.error
    assert (await world.run(deployed([CardError]))).state == "waiting"


@pytest.mark.parametrize(
    "raises", [["Declined"], [Declined(Why.FUNDS, short=Decimal(1))], [jalon.StepFailed], [jalon.Cancelled]]
)
def test_only_exception_classes_of_the_users_can_be_declared(raises):
    with pytest.raises(jalon.InvalidInput, match="raises is a list of your own exception classes"):
        jalon.step(raises=raises)(lambda: None)


async def test_no_crash_changes_what_is_caught():
    @jalon.step(effect="none", raises=[Declined])
    async def check() -> None:
        raise ERRORS["declined"]()

    @jalon.workflow
    async def main() -> Decimal:
        try:
            await jalon.gather(check())
        except Declined as error:
            await jalon.approve("tell them")
            return error.short

    report = await crash_sweep(main(), script=Script(approve=True), crash_recovery=False)
    assert report.run.result == Decimal("1.50") and report.points and not report.uncompared


@pytest.mark.parametrize(("retried", "shown"), [(OSError, ("error", [])), (Exception, ("waiting", ["doubt"]))])
async def test_one_that_is_not_retried_is_not_put_to_the_reconcile(world, retried, shown):
    @jalon.step(raises=[CardError], retries=jalon.Retry(3, on=retried))
    async def pay() -> None:
        raise CardError

    @pay.reconcile
    async def paid() -> None:
        raise OSError("the provider is down")

    @jalon.workflow
    async def order() -> None:
        await pay()

    run = await world.run(order())
    assert (run.state, [request.kind for request in run.requests]) == shown


VERSION = """
import jalon

class Declined(Exception): ...

@jalon.step(raises=[Declined])
async def charge() -> None:
    raise Declined

@jalon.workflow
async def child() -> None:
    await charge()

@jalon.workflow
async def order() -> None:
    for call in (charge, child):
        try:
            await call()
        except Declined:
            await jalon.signal("go")
"""


def module_of_shop(name):
    module = types.ModuleType(f"shop.{name}")
    exec(VERSION, vars(module))
    return module


async def test_two_versions_each_get_their_own_class_of_one_name(world):
    one, _ = module_of_shop("one"), module_of_shop("two")
    assert (await world.run(one.order())).state == "waiting"
    # The first version's code has moved to another file.
    moved, *_ = map(module_of_shop, ("moved", "one", "three"))
    for _ in range(2):
        await world.signal("go")
        run = await world.run(moved.order())
    assert run.state == "done"


async def test_a_subclass_that_the_next_process_has_not_imported_arrives_as_its_declared_base(world):
    @jalon.step(raises=[CardError])
    async def pay() -> None:
        class Stolen(CardError): ...

        raise Stolen("stolen")

    @jalon.workflow
    async def order() -> str:
        try:
            await pay()
        except CardError as error:
            await jalon.signal("go")
            return str(error)

    await world.run(order())
    gc.collect()
    assert "Stolen" not in [kind.__name__ for kind in CardError.__subclasses__()]
    await world.signal("go")
    assert (await world.run(order())).result == "stolen"

"""Steps and workflows that are methods."""

import dataclasses
import threading
from typing import Self

import pydantic
import pytest

import jalon


class Service:
    def __init__(self):
        self.calls = []

    @jalon.step
    def count(self, what: str) -> int:
        self.calls.append(what)
        return len(self.calls)

    @jalon.workflow
    async def twice(self, what: str) -> int:
        await self.count(what)
        await jalon.approve(what)
        return await self.count(what)

    @jalon.step
    @classmethod
    def inner(cls, what: str) -> str:
        return f"{cls.__name__} {what}"

    @classmethod
    @jalon.step
    def outer(cls, what: str) -> str:
        return f"{cls.__name__} {what}"

    @jalon.step
    @staticmethod
    def static(cls: str) -> str:
        return cls

    @staticmethod
    @jalon.step
    def outer_static(what: str) -> str:
        return what

    @jalon.workflow
    @classmethod
    async def named(cls) -> str:
        await jalon.approve("go")
        return await cls.inner("run")


class Special(Service):
    pass


class Account(pydantic.BaseModel):
    name: str
    plan: str = "free"

    @jalon.step
    def renamed(self, name: str) -> Self:
        return self.model_copy(update={"name": name})

    @jalon.workflow
    async def describe(self) -> str:
        await jalon.approve(self)
        return repr((await self.renamed(self.name * 2)).model_dump(exclude_unset=True))


shared = Service()


async def test_each_kind_of_method_gets_its_instance_or_class(world):
    service = Special()

    @jalon.workflow
    async def main() -> list:
        calls = [service.count("a"), Service.count(service, "b"), service.inner("c"), Special.outer("d")]
        return [await call for call in (*calls, service.static("e"), service.outer_static("f"))]

    assert (await world.run(main())).result == [1, 2, "Special c", "Special d", "e", "f"]
    assert service.count.fn("g") == 3 and service.calls == ["a", "b", "g"]


async def test_a_dataclass_is_copied_and_compared_but_for_its_client_and_its_reconcile_gets_it(world):
    urls, lock = ["a"], threading.Lock()

    @dataclasses.dataclass
    class Api:
        url: str
        client: object

        @jalon.step
        def post(self, page: int) -> str:
            world.crash_once("posted")

        @post.reconcile
        def posted(self, page: int) -> str:
            self.url += f"/{page}"
            return f"{self.url} {self.client is lock}"

    @jalon.workflow
    async def main() -> list[str]:
        api = Api(urls[0], lock)
        return [await api.post(1), api.url]

    await world.crash(main())
    urls[0] = "b"
    assert (await world.run(main())).reason == "diverged"
    urls[0] = "a"
    assert (await world.resume()).result == ["a/1 True", "a"] and world.effects == ["posted"]


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (lambda: Account(name="a").describe(), "{'name': 'aa'}"),
        (lambda: shared.twice("a"), 2),
        (lambda: Special.named(), "Special run"),
    ],
    ids=["a model", "a shared object", "a class"],
)
async def test_a_run_starts_from_a_method_and_a_resume_finds_its_instance(world, call, result):
    await world.run(call())
    await world.approve("r1")
    assert (await world.resume()).result == result


async def test_an_object_that_a_resume_could_not_find_starts_no_run_but_may_be_a_child(world):
    @jalon.workflow
    async def main():
        return await Service().twice("a")

    with pytest.raises(jalon.InvalidInput, match="a resume could not find this Service again"):
        await world.run(Service().twice("a"))
    assert (await world.run(main())).state == "waiting"


def test_the_command_line_runs_a_method(project):
    project.write("""
        @dataclasses.dataclass
        class Api:
            url: str

            @jalon.workflow
            async def main(self, page: int) -> str: return f"{self.url}/{page}"

        live = Api("live")
    """)
    assert project.json("run", "flow.py:live.main", "--input", '{"page": 1}')["result"] == "live/1"
    assert project.json("run", "flow.py:Api.main", "--input", '{"self": {"url": "u"}, "page": 2}')["result"] == "u/2"
    assert (
        "needs the argument `self`" in project.jalon("run", "flow.py:Api.main", "--input", '{"page": 1}', code=2).stderr
    )

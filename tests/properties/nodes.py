"""The parts of a generated workflow. Each kind says how it runs, and what the model allows it to give.

An outcome is `("ok", text)` or `("error", kind)`. A node's label is its place in the tree, such as `n.0.2`.
`context` is a digest of the results before it, so an effect shows which past it was based on.
"""

import asyncio
import functools
import itertools
import zlib
from contextvars import ContextVar
from typing import Literal

import msgspec
from properties.outside import Declined

import jalon

OUTSIDE = ContextVar("outside")
KINDS = {}
# The bounds are written again in `promises`, which checks them.
LIMITERS = {
    "single": jalon.Limiter("soak single", concurrency=1),
    "paced": jalon.Limiter("soak paced", rate="2/10s"),
    "keyed": jalon.Limiter("soak keyed", concurrency=2, rate="3/100s", by=lambda label: label[-1]),
}
# By depth, so that no workflow waits for one that called it.
_BY_DEPTH = jalon.Limiter("soak depth", concurrency=1, by=lambda label: label.count("."))


class Node(msgspec.Struct, frozen=True, tag=True, omit_defaults=True, repr_omit_defaults=True):
    def __init_subclass__(cls):
        KINDS[cls.__name__] = cls

    @property
    def parts(self):
        return getattr(self, "nodes", ())

    def labelled(self, label):
        return [(node, f"{label}.{index}") for index, node in enumerate(self.parts)]

    def walk(self, label="n"):
        yield self, label
        for node, below in self.labelled(label):
            yield from node.walk(below)

    def models(self, label, healed):
        return [model(node, below, healed) for node, below in self.labelled(label)]

    def call(self, label, context):
        """One durable call, to be a branch of a group."""
        return subtree(dump(self), label, OUTSIDE.get().as_deployed("machine_started", label, context))

    def text(self, value):
        """What the value of `call` stands for."""
        return value

    async def run(self, label, context):
        return self.text(await self.call(label, context))


def dump(node):
    return msgspec.json.encode(node).decode()


@functools.lru_cache(maxsize=4096)
def load(text):
    def build(fields):
        parts = {"nodes": tuple(map(build, fields["nodes"]))} if "nodes" in fields else {}
        parts |= {"limiters": tuple(fields["limiters"])} if "limiters" in fields else {}
        return KINDS[fields.pop("type")](**fields | parts)

    return build(msgspec.json.decode(text))


@functools.lru_cache(maxsize=4096)
def model(node, label="n", healed=False):
    """Every outcome that the promises allow, whatever the crashes. `healed`: broken steps were mended midway."""
    return frozenset(node.model(label, healed))


def kind_of(error):
    if isinstance(error, jalon.StepFailed):
        return "budget" if error.type.endswith("BudgetExceeded") else error.type.replace("Declined", "undeclared")
    if isinstance(error, Declined) and not hasattr(error, "label"):
        return "without its field"
    return type(error).__name__


async def evaluate(node, label, context):
    """Run a node, and show the outside world what the workflow saw: live, and again on every replay."""
    if OUTSIDE.get().deploys % 2:
        jalon.log(f"Any deploy may add a line like this, at {label}.")
    try:
        value = await node.run(label, context)
    except (Exception, jalon.Cancelled) as error:
        OUTSIDE.get().on_outcome(label, node, ("error", kind_of(error)))
        raise
    OUTSIDE.get().on_outcome(label, node, ("ok", value))
    return value


async def _subtree(node: str, label: str, context: str) -> str:
    OUTSIDE.get().on_call(label, context)
    return await evaluate(load(node), label, context)


subtree = jalon.workflow(_subtree)
_LIMITED = {most: jalon.workflow(limits=jalon.Limits(max_steps=most))(_subtree) for most in range(5)}
_EXCLUSIVE = jalon.workflow(limiter=_BY_DEPTH)(_subtree)


@jalon.workflow
async def main(node: str, label: str = "n") -> str:
    return await evaluate(load(node), label, "")


@jalon.workflow(name="main", limiter=jalon.Limiter("soak runs", concurrency=1))
async def exclusive_main(node: str, label: str = "n") -> str:
    return await evaluate(load(node), label, "")


def after(context, value):
    return f"{zlib.crc32(f'{context}{value}'.encode()):x}"


def values(outcomes):
    return [value for how, value in outcomes if how == "ok"]


def errors(*models):
    return {outcome for outcomes in models for outcome in outcomes if outcome[0] == "error"}


def listed(texts):
    return f"[{' '.join(texts)}]"


class Step(Node):
    """It raises NotApplied `refusals` times, each of which is retried. One that `is_broken` always raises.

    What it raises then is in its `raises` if it `declares`. One that `reports` emits, saves and spends before
    its effect, and its refusals ask for a pause.
    """

    effect: Literal["none", "idempotent", "once"] = "once"
    reconciles: bool = False
    is_sync: bool = False
    refusals: int = 0
    is_broken: bool = False
    lock: str | None = None
    timeout: int | None = None
    declares: bool = False
    reports: bool = False
    limiters: tuple[str, ...] = ()

    def call(self, label, context):
        return _step(self)(label, OUTSIDE.get().as_deployed("step_started", label, context))

    def model(self, label, healed):
        # A time-out uses up a retry, which may leave too few for the refusals.
        late = ["TimeoutError", *["NotApplied"] * self.refusals] if self.timeout else []
        kinds = ["Declined" if self.declares else "ValueError"] * self.is_broken + late
        return [("error", kind) for kind in kinds] + [("ok", label)] * (healed or not self.is_broken)


def _report(label):
    running = jalon.current()
    running.emit(label)
    return running.save(running.attempt)


@functools.cache
def _step(step):
    async def awaiting(label: str, context: str) -> str:
        outside = jalon.current().resources
        outside.on_start(label)
        try:
            if step.reports:
                await _report(label)
                outside.on_save(label)
            await asyncio.sleep(outside.pause())
            outside.apply(step, label, context)
            await asyncio.sleep(outside.pause())
        finally:
            outside.on_end(label)
        return label

    def blocking(label: str, context: str) -> str:
        outside = jalon.current().resources
        outside.on_start(label)
        try:
            outside.apply(step, label, context)
        finally:
            outside.on_end(label)
        return label

    async def look(label: str, context: str) -> str:
        outside = jalon.current().resources
        outside.on_call(label, context)
        await asyncio.sleep(outside.pause())
        if not outside.has_applied(label, jalon.current().key):
            raise jalon.NotApplied
        return label

    retries = jalon.Retry(step.refusals, wait="5s")
    options = {"lock": step.lock, "timeout": step.timeout, "raises": [Declined] * step.declares}
    options["limiter"] = [LIMITERS[name] for name in step.limiters]
    make = jalon.step(effect=step.effect, retries=retries, name=step.effect, **options)
    made = make(blocking if step.is_sync else awaiting)
    if step.reconciles:
        made.reconcile(look)
    return made


class Request(Node):
    """An approval, a question or a signal. With no `answer` it must have a time-out, or the run never ends.

    A signal that `is_redelivered` is sent twice, with one key.
    """

    kind: Literal["approval", "question", "signal"] = "approval"
    answer: Literal["yes", "no"] | None = "yes"
    timeout: int | None = None
    is_redelivered: bool = False

    def call(self, label, context):
        if self.kind == "signal":
            return jalon.signal(label, str, timeout=self.timeout)
        wait = jalon.approve if self.kind == "approval" else jalon.ask
        context = OUTSIDE.get().as_deployed("request_opened", label, context)
        return wait({"label": label, "context": context}, timeout=self.timeout)

    def text(self, value):
        return "approved" if self.kind == "approval" else value

    def said(self, label):
        return f"{self.answer}@{label}"

    def model(self, label, healed):
        is_denied = (self.kind, self.answer) == ("approval", "no")
        answered = ("error", "Rejected") if is_denied else ("ok", self.text(self.said(label)))
        return [answered] * bool(self.answer) + [("error", "Expired")] * bool(self.timeout)


class Sleep(Node):
    seconds: int = 10

    def call(self, label, context):
        return jalon.sleep(self.seconds)

    def text(self, value):
        return "slept"

    async def run(self, label, context):
        before = await jalon.now()
        await self.call(label, context)
        return "slept" if (await jalon.now() - before).total_seconds() >= self.seconds else "woke early"

    def model(self, label, healed):
        return [("ok", "slept")]


class Raise(Node):
    """A bug in the workflow's own code."""

    async def run(self, label, context):
        raise KeyError(label)

    def model(self, label, healed):
        return [("error", "KeyError")]


class Series(Node):
    """One that `counts` keeps the number of its nodes that have ended in the run's status, under its label."""

    nodes: tuple[Node, ...]
    counts: bool = False

    async def run(self, label, context):
        results = []
        for node, below in self.labelled(label):
            results.append(await evaluate(node, below, context))
            context = after(context, results[-1])
            if self.counts:
                jalon.status(**{label: len(results)})
        return listed(results)

    def model(self, label, healed):
        models = self.models(label, healed)
        reached = models[: next((at + 1 for at, each in enumerate(models) if not values(each)), None)]
        return errors(*reached) | {("ok", listed(texts)) for texts in itertools.product(*map(values, models))}


class Group(Node):
    """`jalon.gather` or, with a `width`, `jalon.parallel`."""

    nodes: tuple[Node, ...]
    width: int | None = None
    collects: bool = False

    async def run(self, label, context):
        calls = [node.call(below, context) for node, below in self.labelled(label)]
        if self.width:
            how = "collect" if self.collects else "raise"
            results = await jalon.parallel(lambda call: call, calls, self.width, errors=how)
        else:
            results = await jalon.gather(*calls)
        return listed(
            kind_of(result) if isinstance(result, Exception) else node.text(result)
            for node, result in zip(self.nodes, results, strict=True)
        )

    def model(self, label, healed):
        models = self.models(label, healed)
        if self.width and self.collects:
            models = [{("ok", text) for _, text in outcomes} for outcomes in models]
        return errors(*models) | {("ok", listed(texts)) for texts in itertools.product(*map(values, models))}


class Race(Node):
    nodes: tuple[Node, ...]

    async def run(self, label, context):
        index, value = await jalon.race(*(node.call(below, context) for node, below in self.labelled(label)))
        return f"{index}:{self.nodes[index].text(value)}"

    def model(self, label, healed):
        models = self.models(label, healed)
        return errors(*models) | {("ok", f"{at}:{text}") for at, each in enumerate(models) for text in values(each)}


class Embed(Node):
    """Plain asyncio code, with a task and a keyed call for each node.

    `first` cancels the others once one has ended. With `timeout`, the second node stands in for a first that is late.
    """

    nodes: tuple[Node, ...]
    how: Literal["gather", "task group", "as completed", "first", "timeout"] = "gather"
    seconds: int = 3

    def call(self, label, context):
        return jalon.embed(self._code(label, context))

    async def _code(self, label, context):
        async def one(index):
            node, below = self.labelled(label)[index]
            # Tasks differ in how many turns of the loop they take.
            for _ in range(3 * index):
                await asyncio.sleep(0)
            return f"{index}:{node.text(await jalon.keyed(below, node.call(below, context)))}"

        if self.how == "timeout":
            try:
                async with asyncio.timeout(self.seconds):
                    return await one(0)
            except TimeoutError:
                return await one(1)
        if self.how == "task group":
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(one(index)) for index in range(len(self.nodes))]
            except ExceptionGroup as failed:
                raise failed.exceptions[0] from None
            return listed(task.result() for task in tasks)
        tasks = [asyncio.create_task(one(index)) for index in range(len(self.nodes))]
        if self.how == "gather":
            return listed(await asyncio.gather(*tasks))
        if self.how == "as completed":
            return listed([await ended for ended in asyncio.as_completed(tasks)])
        [first], others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in sorted(others, key=tasks.index):
            task.cancel()
        return first.result()

    def model(self, label, healed):
        models = self.models(label, healed)[: 2 if self.how == "timeout" else None]
        texts = [[f"{at}:{text}" for text in values(each)] for at, each in enumerate(models)]
        if self.how in ("first", "timeout"):
            return errors(*models) | {("ok", text) for each in texts for text in each}
        orders = itertools.permutations(texts) if self.how == "as completed" else [texts]
        return errors(*models) | {("ok", listed(each)) for order in orders for each in itertools.product(*order)}


class Catch(Node):
    """The second node handles an error of the first."""

    nodes: tuple[Node, Node]

    async def run(self, label, context):
        body, handler = self.labelled(label)
        try:
            return await evaluate(*body, context)
        except (jalon.StepFailed, jalon.Rejected, jalon.Expired, KeyError, Declined) as error:
            caught = kind_of(error)
        return f"{caught}>{await evaluate(*handler, after(context, caught))}"

    def model(self, label, healed):
        body, handler = self.models(label, healed)
        caught = [kind for _, kind in errors(body)]
        handled = {("ok", f"{kind}>{text}") for kind in caught for text in values(handler)}
        return {("ok", text) for text in values(body)} | handled | (errors(handler) if caught else set())


class Finally(Node):
    """The second node cleans up after the first, even after a cancellation."""

    nodes: tuple[Node, Node]

    async def run(self, label, context):
        body, clean_up = self.labelled(label)
        try:
            return await evaluate(*body, context)
        finally:
            await clean_up[0].call(clean_up[1], context)

    def model(self, label, healed):
        body, clean_up = self.models(label, healed)
        return errors(clean_up) | (body if values(clean_up) else set())


class Child(Node):
    """A child workflow, with a budget if `max_steps` is set. Exclusive ones of one depth go one at a time."""

    nodes: tuple[Node]
    max_steps: int | None = None
    is_exclusive: bool = False

    async def run(self, label, context):
        [(node, below)] = self.labelled(label)
        context = OUTSIDE.get().as_deployed("machine_started", below, context)
        return await (_EXCLUSIVE if self.is_exclusive else _LIMITED.get(self.max_steps, subtree))(
            dump(node), below, context
        )

    def model(self, label, healed):
        steps = sum(isinstance(node, Step) for node, _ in self.walk())
        may_run_out = self.max_steps is not None and steps > self.max_steps
        return self.models(label, healed)[0] | ({("error", "budget")} if may_run_out else set())


class Stages(Series):
    """A series as a declared machine, with a state for each node. `is_chatty` makes it sum up its history."""

    is_chatty: bool = False

    def call(self, label, context):
        return _machine(len(self.nodes))(Journey(dump(self), label, context))

    def text(self, value):
        return listed(value.results)

    run = Node.run


class Journey(msgspec.Struct):
    node: str
    label: str
    context: str
    results: list[str] = []


@functools.cache
def _machine(count):
    table = [("next", f"s{at}", f"s{at + 1}") for at in range(count)]
    machine = jalon.Machine("stages", data=Journey, initial="s0", transitions=table)

    async def stage(data: Journey) -> tuple[str, Journey]:
        stages = load(data.node)
        if stages.is_chatty:
            jalon.log("." * 20_000)
        data.results.append(await evaluate(*stages.labelled(data.label)[len(data.results)], data.context))
        data.context = after(data.context, data.results[-1])
        if stages.counts:
            jalon.status(**{data.label: len(data.results)})
        return "next", data

    for at in range(count):
        machine.state(name=f"s{at}")(stage)
    return machine

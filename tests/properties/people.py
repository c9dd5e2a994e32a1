"""What the people around a generated run can say to it, each as a function to await."""

import functools

from properties.nodes import Request

from jalon.journal.format.entries import SignalSent
from jalon.statemachine.testing.points import MAIN_RUN as RUN


async def things_to_say(engine, nodes, outside, run_id=RUN):
    """Answers to the open requests, and the signals not yet sent. Doubts are resolved by looking outside."""
    things = []
    for request in await engine.requests(run_id):
        if request.kind == "doubt":
            things.append(functools.partial(_resolve, engine, request, outside))
        elif (node := nodes[label := request.subject["label"]]).answer and request.kind == "approval":
            things.append(functools.partial(engine.approve, run_id, request.id, deny=node.answer == "no"))
        elif node.answer:
            things.append(functools.partial(engine.reply, run_id, request.id, node.said(label)))
    entries = await engine._host.journal.read(lambda reader: reader.entries(run_id))
    sent = {entry.name for entry in entries if isinstance(entry, SignalSent)}
    for label, node in nodes.items():
        if isinstance(node, Request) and node.kind == "signal" and node.answer and label not in sent:
            things.append(functools.partial(_signal, engine, run_id, label, node))
    return things


async def _signal(engine, run_id, label, node):
    await engine.signal(run_id, label, node.said(label), key=label if node.is_redelivered else None)
    if node.is_redelivered:
        await engine.signal(run_id, label, "again", key=label)


async def _resolve(engine, doubt, outside):
    label = doubt.subject["input"]["label"]
    if outside.has_applied(label, doubt.subject["key"]):
        return await engine.resolve(doubt.run, doubt.id, applied=label)
    return await engine.resolve(doubt.run, doubt.id, retry=True)

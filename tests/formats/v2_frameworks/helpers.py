"""The agents of the runs in `journal.sql`. Those runs must always resume, so never change what these call."""

from support.frameworks import FRAMEWORKS, in_full
from support.model_server import Response, call, reply

import jalon

REPLIES = [
    reply(call("lookup", {"order": "17"}, id="c1"), call("lookup", {"order": "18"}, id="c2")),
    reply(call("refund", {"amount": 120})),
    reply(text="All done."),
]


def answer(request):
    body, headers = in_full(request, REPLIES[request.turn])
    return Response(body, headers=headers)


def workflow_of(url, effects):
    async def lookup(order: str) -> str:
        effects.append(f"lookup {order}")
        return f"found {order}"

    def refund(amount: int) -> str:
        effects.append(f"refund {amount}")
        return "refunded"

    @jalon.workflow
    async def helper(framework: str) -> str:
        options = {"effects": {"lookup": "none"}, "asks": ["refund"], "instructions": "Help.", "name": "helper"}
        agent = FRAMEWORKS[framework](url, [lookup, refund], **options)
        return agent.text(await agent.call("Refund order 17."))

    return helper

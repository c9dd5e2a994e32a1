"""The handler of PostCredit: a process that keeps accounts in a file, and can say what it has already posted."""

import json
import os
import sys
from pathlib import Path

request = json.loads(sys.stdin.readline())
effect = request["effect"]
accounts = Path(request["resource_bindings"][0]["config"]["path"])
posting = {"offer": request["arguments"]["offer"], "number": effect["effect_id"][-8:]}


def reply(outcome: str, **fields: object) -> None:
    receipt = {"effect_id": effect["effect_id"], "request_digest": effect["request_digest"], "outcome": outcome}
    print(json.dumps({**fields, "effect_receipt": receipt}))


if os.environ["ACCOUNTS_TOKEN"] != "open-sesame-42":
    reply("not_applied", ok=False, error={"code": "AccessDenied", "message": "The token is wrong"})
elif request["operation"] == "invoke":
    with accounts.open("a") as file:
        file.write(json.dumps(posting) + "\n")
        file.flush()
        os.fsync(file.fileno())
    reply("applied", ok=True, value=posting)
elif accounts.exists() and posting["number"] in accounts.read_text():
    reply("applied", ok=True, value=posting)
else:
    reply("not_applied", ok=False, error={"code": "NotPosted", "message": "There is no such posting"})

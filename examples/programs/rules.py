"""A decision provider for the three programs. It follows fixed rules, so it needs no model."""

from typing import Any

Json = dict[str, Any]


def answer(result: object) -> Json:
    return {"action": "answer_directly", "result": result}


def decide(request: Json) -> Json:
    inputs = request["inputs"]
    match request["agent_name"]:
        case "Rater":
            return answer("major" if inputs["complaint"]["days_late"] >= 7 else "minor")
        case "Negotiator":
            return answer({"customer": inputs["customer"], "cents": 2500 if inputs["severity"] == "major" else 500})
        case "Bookkeeper" if request["observations"]:
            return answer(request["observations"][-1]["value"])
        case "Bookkeeper":
            return {"target_ref": "tool:shop.credit/PostCredit", "arguments": inputs}
        case "Editor":
            words = inputs["headline"]["text"].split()[:-1]
            return answer({"text": " ".join(words), "fits": len(words) <= 4})
        case "Reviewer":
            return answer({"package": inputs["package"], "risky": "sql" in inputs["package"]})
    raise ValueError(f"There is no rule for {request['agent_ref']}")

import pytest
from support.frameworks import in_full
from support.model_server import ModelServer, Response, reply


class Model(ModelServer):
    """Gives the reply of `script` that follows those already in the conversation, or what `script(request)` gives."""

    def __init__(self):
        super().__init__(self._reply)
        self.script = []

    def _reply(self, request):
        if request.path == "/v1/responses" and not callable(self.script):
            return self._as_response(request)
        answer = self.script(request) if callable(self.script) else self.script[request.turn]
        answer = reply(text=answer) if isinstance(answer, str) else answer
        if answer.status != 200 or "choices" not in answer.body:
            return answer
        body, headers = in_full(request, answer)
        return Response(body, headers=headers)

    def _as_response(self, request):
        """For a script with one tool call in each reply but the last."""
        answer = self.script[sum(item.get("type") == "function_call" for item in request.body["input"])]
        if isinstance(answer, str):
            text = {"type": "output_text", "text": answer, "annotations": []}
            item = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [text]}
        else:
            [call] = answer.body["choices"][0]["message"]["tool_calls"]
            item = {"type": "function_call", "id": f"f{call['id']}", "call_id": call["id"], **call["function"]}
        whole = {"id": f"r{len(self.requests)}", "object": "response", "created_at": 1, "model": request.body["model"]}
        usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
        return Response(whole | {"status": "completed", "output": [item], "usage": usage})

    @property
    def tool_results(self):
        """Those that the last request told of."""
        return [message["content"] for message in self.requests[-1].messages if message["role"] == "tool"]


@pytest.fixture
def model(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    with Model() as server:
        yield server

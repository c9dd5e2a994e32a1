import pytest
from support.frameworks import in_full
from support.model_server import ModelServer, Response, reply


class Model(ModelServer):
    """Gives the reply of `script` that follows those already in the conversation, or what `script(request)` gives."""

    def __init__(self):
        super().__init__(self._reply)
        self.script = []

    def _reply(self, request):
        answer = self.script(request) if callable(self.script) else self.script[request.turn]
        answer = reply(text=answer) if isinstance(answer, str) else answer
        if answer.status != 200 or "choices" not in answer.body:
            return answer
        body, headers = in_full(request, answer)
        return Response(body, headers=headers)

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

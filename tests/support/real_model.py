"""A small real model, served by llama.cpp behind a LiteLLM proxy, both on loopback."""

import json
import os
import signal
import subprocess
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from support.liveness import free_port, wait_for

from jalon.providers.processes import supervised

SOURCES = Path(__file__).parents[1] / "real_model"
INSTALLED = Path(os.environ.get("JALON_REAL_MODEL_DIR") or Path(__file__).parents[2] / ".real-model")
KEY = "sk-real-model-test"
START_SECONDS = 240

# Without these, LiteLLM fetches its tables from the internet as it starts.
_OFFLINE = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)


@dataclass(frozen=True)
class RealModel:
    """`url` is the proxy, which wants `api_key`. `direct_url` is llama.cpp itself."""

    url: str
    api_key: str
    name: str
    direct_url: str


@contextmanager
def serve_real_model(scratch: Path) -> Iterator[RealModel]:
    """Install what is missing, then serve. The servers' logs go to `scratch`."""
    subprocess.run([SOURCES / "install.sh", INSTALLED], check=True)
    llama = [INSTALLED / "llama/bin/llama-server", "-m", INSTALLED / "smol.gguf", "--alias", "smol"]
    llama += [
        "-c",
        "2048",
        "-n",
        "200",
        "--temp",
        "0",
        "--jinja",
        "--chat-template-file",
        SOURCES / "tools.jinja",
    ]
    with _serving(llama, "/health", scratch / "llama.log") as direct_url:
        route = {"model": "openai/smol", "api_base": f"{direct_url}/v1", "api_key": "none"}
        settings = {
            "model_list": [{"model_name": "smollm2-135m", "litellm_params": route}],
            "general_settings": {"master_key": KEY},
        }
        (scratch / "litellm.yaml").write_text(json.dumps(settings))
        proxy = [INSTALLED / "proxy/bin/litellm", "--config", scratch / "litellm.yaml"]
        with _serving(proxy, "/health/liveliness", scratch / "litellm.log") as url:
            yield RealModel(url, KEY, "smollm2-135m", direct_url)


@contextmanager
def _serving(command: list[str | Path], health_path: str, log: Path) -> Iterator[str]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    env = os.environ | {f"LITELLM_LOCAL_{name}": "True" for name in _OFFLINE}
    argv = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    # Supervised, so that a test run which is killed leaves no server behind.
    argv = supervised(argv, cwd=log.parent, env=env, lock_path=None)

    def is_up() -> bool:
        assert server.poll() is None, f"{command[0]} exited: see {log}"
        with suppress(OSError), urllib.request.urlopen(url + health_path, timeout=5):
            return True
        return False

    with (
        log.open("wb") as output,
        subprocess.Popen(argv, cwd=log.parent, env=env, stdout=output, stderr=output, start_new_session=True) as server,
    ):
        try:
            wait_for(is_up, START_SECONDS)
            yield url
        finally:
            server.send_signal(signal.SIGTERM)

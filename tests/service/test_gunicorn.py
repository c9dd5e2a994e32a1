"""One `jalon.Client`, made and used before gunicorn forks, then shared by the threads of each worker."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from service.shops import wait_for_log
from support.liveness import free_port, wait_for

pytestmark = pytest.mark.chaos

FLOW = """
    @jalon.step
    def book(id: str, amount: int) -> int:
        probe.mark(f"{id} {amount}")
        return amount

    @jalon.workflow
    async def add(first: int) -> int:
        return await book(jalon.current().run_id, first + await jalon.signal("second", int))

    def open_engine():
        return jalon.Engine(serve=[add])
"""
VIEW = """
client = jalon.Client()
# So that the client has connected before the fork.
client.start("add", {"first": 0}, id="at-import")

def answer(number):
    id = f"sum-{number}"
    client.start("add", {"first": number}, id=id, tags={"by": "web"})
    counted = [client.signal(id, "second", 1000, key="only") for _ in range(2)]
    where = {"pid": os.getpid(), "thread": threading.get_ident()}
    return {"sum": client.result(id, timeout=30), "counted": counted, **where}
"""
APPS = {
    "flask": """
import flask, threading

app = flask.Flask(__name__)
app.post("/<int:number>")(answer)
""",
    "django": """
import threading
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"])
urlpatterns = [path("<int:number>", lambda request, number: JsonResponse(answer(number)))]
app = get_wsgi_application()
""",
}


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
@pytest.mark.parametrize("framework", APPS)
def test_a_client_from_before_the_fork_works_in_every_worker_and_thread(project, servers, framework):
    project.write(FLOW)
    project.write(VIEW + APPS[framework], "web.py")
    project.spawn("worker", "--app", "flow:open_engine")
    port, answers = free_port(), []
    options = ["--preload", "--workers", 3, "--threads", 4, "--bind", f"127.0.0.1:{port}", "--no-control-socket"]
    command = [sys.executable, "-m", "gunicorn", *options, "web:app"]
    gunicorn = servers.spawn(*command, cwd=project.folder, env={"JALON_DB": str(project.db)})
    wait_for_log(gunicorn, "Booting worker", 3)

    def ask_until(condition):
        def ask_and_check():
            numbers = range(len(answers), len(answers) + 12)
            answers.extend(threads.map(lambda number: http.post(f"/{number}").raise_for_status().json(), numbers))
            return condition()

        wait_for(ask_and_check)

    def seen(*keys):
        return {tuple(answer[key] for key in keys) for answer in answers}

    options = {"headers": {"Connection": "close"}, "trust_env": False, "timeout": 60}
    with httpx2.Client(base_url=f"http://127.0.0.1:{port}", **options) as http, ThreadPoolExecutor(12) as threads:
        ask_until(lambda: len(seen("pid")) == 3 and len(seen("pid", "thread")) > 3)
        # One worker's exit and another's death must not close or unlock anything for the rest.
        for (pid,), number in zip(seen("pid"), [signal.SIGTERM, signal.SIGKILL], strict=False):
            os.kill(pid, number)
        wait_for_log(gunicorn, "Booting worker", 5)
        ask_until(lambda: len(seen("pid")) == 5)
    gunicorn.terminate()
    assert gunicorn.wait(30) == 0 and "Traceback" not in gunicorn.log()

    numbers = range(len(answers))
    assert [(answer["sum"], answer["counted"]) for answer in answers] == [(1000 + n, [True, False]) for n in numbers]
    assert sorted(project.effects) == sorted(f"sum-{n} {1000 + n}" for n in numbers)
    project.jalon("verify")

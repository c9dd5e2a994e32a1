"""The service's workloads on DBOS. Whatever it polls for, it polls for every 20 ms, where its default is a second."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import service_harness as harness
from dbos import DBOS, DBOSClient
from harness import with_wal

POLL_SECONDS = 0.02


@DBOS.step()
def stamp() -> float:
    return harness.now()


@DBOS.workflow(name="one_step")
def one_step() -> float:
    return stamp()


@DBOS.workflow(name="signalled")
def signalled() -> float:
    DBOS.recv("go")
    return stamp()


def _url(db: str) -> str:
    return db if "://" in db else f"sqlite:///{with_wal(Path(db))}"


def serve(db: str) -> None:
    config = {"name": "bench", "system_database_url": _url(db), "application_version": "1", "log_level": "ERROR"}
    DBOS(config=config | {"enable_otlp": False, "notification_listener_polling_interval_sec": POLL_SECONDS})
    DBOS.launch()
    DBOS.register_queue("work", polling_interval_sec=POLL_SECONDS)
    harness.wait_for_the_end()
    DBOS.destroy()


class Client:
    def __init__(self, db: str) -> None:
        self._client = DBOSClient(system_database_url=_url(db))

    def start(self, workflow: str, id: str) -> None:
        self._client.enqueue({"workflow_name": workflow, "queue_name": "work", "workflow_id": id})

    def signal(self, id: str, name: str) -> None:
        self._client.send(id, None, name)

    def result(self, id: str) -> float:
        return self._client.retrieve_workflow(id).get_result(polling_interval_sec=POLL_SECONDS)

    @asynccontextmanager
    async def for_tasks(self) -> AsyncIterator[tuple[harness.Call, harness.Call]]:
        async def start(workflow: str, id: str) -> None:
            await self._client.enqueue_async({"workflow_name": workflow, "queue_name": "work", "workflow_id": id})

        async def result(id: str) -> float:
            handle = await self._client.retrieve_workflow_async(id)
            return await handle.get_result(polling_interval_sec=POLL_SECONDS)

        yield start, result


if __name__ == "__main__":
    harness.main(serve, Client)

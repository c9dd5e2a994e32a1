"""Sharing work between machines, by notifications, by reserving runs with SKIP LOCKED, and by offering batch rows."""

import math
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Final

from jalon.journal.backend import OFFER_SECONDS, Coordinator, Database, Offer, Topic, id_list
from jalon.journal.postgres.heartbeat import WORKER_NAME, Heartbeat
from jalon.journal.rows import RunRow

_COUNT_SECONDS: Final = 1.0
# A pick reserves a run until it is claimed, or for as long as a project's process may need to start. Comparing epochs
# skips a run that has had an owner since the worker saw it. A pick that would outlast a new one was made before the
# clock was set back, so it is ignored.
_PICK: Final = """
    WITH free AS (
        SELECT runs.number FROM unnest(CAST(:ids AS text[]), CAST(:epochs AS bigint[]))
            WITH ORDINALITY AS seen (id, epoch, place) JOIN runs ON runs.id = seen.id AND runs.epoch = seen.epoch
        WHERE runs.id = ANY(:ids) AND (picked_epoch IS DISTINCT FROM runs.epoch
            OR picked_until NOT BETWEEN now() AND clock_timestamp() + interval '3 s')
        ORDER BY place LIMIT :most FOR UPDATE OF runs SKIP LOCKED)
    UPDATE runs SET picked_epoch = epoch, picked_until = now() + interval '3 s'
    WHERE number = ANY(ARRAY(SELECT number FROM free)) RETURNING id
"""
_OFFER: Final = """
    INSERT INTO offers VALUES (?, ?, ?, ?, now() + ?)
    ON CONFLICT (run_id) DO UPDATE SET purpose = excluded.purpose, gap_us = excluded.gap_us, until = excluded.until
"""


class PostgresCoordinator(Coordinator):
    is_distributed = True
    poll_seconds = 1.0

    def __init__(self, db: Database, heartbeat: Heartbeat) -> None:
        self._db = db
        self._heartbeat = heartbeat
        self._workers, self._counted_at = 0, -math.inf

    def listen(self, topic: Topic, callback: Callable[[], None]) -> None:
        with self._db.explaining_errors():
            self._heartbeat.listen(topic, callback)

    def announce(self, topic: Topic) -> None:
        self._db.execute(f"NOTIFY jalon_{topic}")

    def announce_message(self, owner: str) -> None:
        self._db.execute("SELECT pg_notify('jalon_letters', ?)", (owner,))

    def join_workers(self, kind: str) -> None:
        self._heartbeat.duty.join(kind)

    def has_been_on_duty(self) -> bool:
        return self._heartbeat.duty.has_been_on()

    def set_inbox_watermark(self, run_id: str, now: int) -> None:
        self._db.execute("UPDATE runs SET heard_until = ? WHERE id = ?", (now, run_id))

    def inbox_watermark(self, run_ids: Sequence[str]) -> int:
        query = "SELECT heard_until FROM runs WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id FOR UPDATE"
        return max((at or 0 for (at,) in self._db.execute(query, (id_list(run_ids),))), default=0)

    def pick(self, rows: Sequence[RunRow], most: int) -> list[RunRow]:
        # The same notification woke the others on duty, so leave them their share.
        share = min(most, math.ceil(len(rows) / (self._heartbeat.duty.others + 1)))
        values = {"ids": [row.id for row in rows], "epochs": [row.epoch for row in rows], "most": share}
        picked = {run_id for (run_id,) in self._db.execute(_PICK, values)}
        return [row for row in rows if row.id in picked]

    def count_workers(self) -> int:
        if time.monotonic() > self._counted_at + _COUNT_SECONDS:
            query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = ?"
            (self._workers,) = self._db.execute(query, (WORKER_NAME,)).fetchone()
            self._counted_at = time.monotonic()
        return self._workers

    def offer(self, run_id: str, offer: Offer) -> None:
        self._db.execute(_OFFER, (run_id, *offer, timedelta(seconds=OFFER_SECONDS)))
        self.announce("work")

    def offered_ids(self) -> list[str]:
        return [run_id for (run_id,) in self._db.execute("SELECT run_id FROM offers WHERE until > now()")]

    def take_offer(self, run_id: str) -> Offer | None:
        query = "DELETE FROM offers WHERE run_id = ? RETURNING batch, purpose, gap_us"
        return next((Offer(*row) for row in self._db.execute(query, (run_id,))), None)

    def withdraw_offers(self, batch: str) -> None:
        self._db.execute("DELETE FROM offers WHERE batch = ?", (batch,))

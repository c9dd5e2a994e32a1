"""Taking turns to watch for work, so that what one start or one dead owner costs doesn't grow with the workers.

Of the workers that can run the same things, a few at a time are on duty. Only those are notified of new work, and look
for the runs of dead owners. The others find work by polling.
"""

import logging
import math
import random
import secrets
import time
from hashlib import sha256
from typing import Final

import psycopg

from jalon.journal.postgres.connection import Connection
from jalon.journal.postgres.errors import READ_ONLY

# Up to this many workers are always on duty.
PLACES: Final = 4
# The shortest and longest turn. If they were all equal, workers that ask together would get the same answers for ever.
_TURN_SECONDS: Final = (0.8, 1.4)
# A place comes free before its holder's turn ends, or the holder would always be first to take it again.
_IS_HELD: Final = "duties.taken_at BETWEEN now() - interval '0.75 s' AND clock_timestamp()"
# It shares a connection with the renewal of the lease, so it must wait neither for a lock nor for a standby.
_TAKE_PLACE: Final = f"""
    SET LOCAL lock_timeout = 100; SET LOCAL synchronous_commit = off;
    WITH taken AS (
        INSERT INTO duties SELECT '{{kind}}', free.place, '{{name}}', now()
        FROM generate_series(1, {PLACES}) AS free (place)
        LEFT JOIN duties ON kind = '{{kind}}' AND duties.place = free.place WHERE ({_IS_HELD}) IS NOT TRUE
        ORDER BY (holder = '{{name}}') IS TRUE DESC, taken_at NULLS FIRST, random() LIMIT 1
        ON CONFLICT (kind, place) DO UPDATE SET holder = excluded.holder, taken_at = now() WHERE NOT {_IS_HELD}
        RETURNING 1)
    SELECT EXISTS (SELECT 1 FROM taken), count(DISTINCT holder) FROM duties
    WHERE kind = '{{kind}}' AND holder <> '{{name}}' AND taken_at > now() - interval '2 s'
"""
_CANNOT_ASK: Final = "This worker can't take turns with the others, so it will hear of every start: %s"
# The user's code may seed the shared generator alike in every process.
_random: Final = random.SystemRandom()


class Duty:
    """A worker is on duty until it has been refused a place, so one that can't ask misses nothing."""

    def __init__(self) -> None:
        self.is_on = True
        # How many others have lately been on duty.
        self.others = 0
        self._name = secrets.token_hex(8)
        self._kind = ""
        self._has_been_on, self._has_warned = True, False
        self._next_at = -math.inf

    def join(self, kind: str) -> None:
        """A process that joins as two kinds of worker is a kind of its own."""
        self._kind = sha256(f"{self._kind} {kind}".encode()).hexdigest()[:32]

    def has_been_on(self) -> bool:
        """Whether it has been on duty since this was last asked. A worker may have had no room during its turn."""
        has_been, self._has_been_on = self._has_been_on, False
        return has_been or self.is_on

    def ask_if_due(self, connection: Connection) -> float:
        """Ask for a place if it is time to, and return the seconds until the next time."""
        if not self._kind:
            return math.inf
        if time.monotonic() >= self._next_at:
            self._ask(connection)
            self._has_been_on |= self.is_on
            self._next_at = time.monotonic() + _random.uniform(*_TURN_SECONDS)
        return max(self._next_at - time.monotonic(), 0)

    def _ask(self, connection: Connection) -> None:
        try:
            results = connection.execute(_TAKE_PLACE.format(kind=self._kind, name=self._name).encode(), prepare=False)
            [(self.is_on, self.others)] = results.set_result(-1).fetchall()
        except psycopg.Error as error:
            if connection.closed:
                raise
            self.is_on = True
            is_passing = error.sqlstate == READ_ONLY or isinstance(error, psycopg.OperationalError)
            if not (is_passing or self._has_warned):
                self._has_warned = True
                logging.getLogger("jalon").warning(_CANNOT_ASK, error.diag.message_primary)

"""Makes writes, and makes them again if a failover lost them.

A standby that was behind when it took over lacks the newest commits. Each write therefore names the
server that took the last one, and is held back if another has taken its place.
"""

import logging
import threading
import time
from collections import deque
from datetime import datetime
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from sanning_anchor_backends.postgres.address import Address
from sanning_anchor_backends.postgres.pool import Connection, Pool

logger = logging.getLogger("sanning_anchor")

KEPT_BYTES = 32 * 2**20
KEPT_SECONDS = 3600
_BYTES_OF_BOOKKEEPING = 1024
_SERVER = "pg_postmaster_start_time()"
"""Tells servers apart, and a server from itself before a restart, also behind pgbouncer."""


class Write(NamedTuple):
    """A call of one of our SQL functions, which is safe to repeat.

    It returns true if it changed something, false if that was done already, and null if it cannot.
    """

    call: str
    arguments: tuple[Any, ...]


def _size(value: object) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return len(value) if isinstance(value, bytes | str) else 8


class _Kept(NamedTuple):
    write: Write
    size: int
    time: float


class Writes:
    """One process's writes to one store."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._lock = threading.Lock()
        self._server: datetime | None = None
        self._recent: deque[_Kept] = deque()
        self._bytes = 0
        self._forgot_some = False

    def make(self, pool: Pool, write: Write) -> bool | None:
        """Returns what the function returned, once the server has all recent writes too."""
        query = (
            f"select {_SERVER}, case when {_SERVER} = coalesce(%s, {_SERVER}) "
            f'then "{self._address.schema}".{write.call} end'
        )
        while True:
            expected = self._server
            ((server, result),) = pool.rows(query, (expected, *write.arguments))
            with self._lock:
                self._server = self._server or server
                if server != self._server:
                    self._server = pool.run(partial(self._send_again, known=self._server))
                elif expected in (None, server):
                    if result is not None:
                        self._keep(write)
                    return None if result is None else bool(result)

    def _keep(self, write: Write) -> None:
        now = time.monotonic()
        self._recent.append(kept := _Kept(write, _size(write) + _BYTES_OF_BOOKKEEPING, now))
        self._bytes += kept.size
        while self._recent and (
            self._bytes > KEPT_BYTES or now - self._recent[0].time > KEPT_SECONDS
        ):
            self._bytes -= self._recent.popleft().size
            self._forgot_some = True

    def _send_again(self, connection: Connection, known: datetime | None) -> datetime | None:
        """Repeats the recent writes in one transaction. Returns the server that now has them."""
        results = []
        with connection.transaction(), connection.cursor(binary=True) as cursor:
            ((server,),) = cursor.execute(f"select {_SERVER}").fetchall()
            if server == known:
                return known
            for call, run in groupby((kept.write for kept in self._recent), lambda each: each.call):
                query = f'select "{self._address.schema}".{call}'
                cursor.executemany(query, (write.arguments for write in run), returning=True)
                results += cursor.fetchall()
                while cursor.nextset():
                    results += cursor.fetchall()
        self._report([result for (result,) in results])
        return server  # type: ignore[no-any-return]

    def _report(self, results: list[bool | None]) -> None:
        shown = self._address.shown
        if lost := results.count(True):
            logger.warning("%s lost %d writes in a failover; they were sent again", shown, lost)
        if taken := results.count(None):
            logger.error(
                "%s lost %d links in a failover, and others took their places", shown, taken
            )
        if self._forgot_some and results[:1] != [False]:
            logger.error(
                "%s may have lost older writes than this process still holds: run verify", shown
            )

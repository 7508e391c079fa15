"""Notifications to any host, by PostgreSQL's LISTEN and NOTIFY."""

import time
from contextlib import suppress
from typing import Any

from django.db import Error

# NOTIFY takes a lock on the whole server, so a process sends at most one in this many seconds.
# A node that hears one polls again after that time, and so finds what was not announced.
COALESCE_SECONDS = 0.002

_last_sent = 0.0


def notify(connection: Any, queue: str) -> None:
    global _last_sent
    now = time.monotonic()
    if now - _last_sent <= COALESCE_SECONDS or connection.connection is None:
        return
    _last_sent = now
    with suppress(Error), connection.wrap_database_errors, connection.connection.cursor() as cursor:
        cursor.execute("SELECT pg_notify('moul', %s)", [queue])


class PostgresListener:
    """Listens on a connection that is also used for queries, until that connection closes."""

    def __init__(self, connection: Any) -> None:
        self.driver = connection.connection
        self._translate_errors = connection.wrap_database_errors
        self._heard: set[str] = set()
        # The driver gives this handler the notifications that arrive during a query.
        self.driver.add_notify_handler(lambda notice: self._heard.add(notice.payload))
        with self._translate_errors:
            self.driver.execute("LISTEN moul", prepare=False)

    def fileno(self) -> int:
        return int(self.driver.fileno())

    def heard(self) -> set[str]:
        """The notifications that have come since the last call."""
        with self._translate_errors:
            self.driver.pgconn.consume_input()
        heard = self._heard
        self._heard = set()
        while notice := self.driver.pgconn.notifies():
            heard.add(notice.extra.decode())
        return heard

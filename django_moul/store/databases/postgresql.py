"""PostgreSQL: COPY, LISTEN and NOTIFY, and no session state that a pooler would mislay."""

import re
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from itertools import count
from typing import Any

import psycopg
from django.db import Error

from django_moul import conf, values
from django_moul.store.databases.base import COALESCE, Database, lock_patience

TURN = 0x6D6F756C  # "moul"


class PostgreSQL(Database):
    spellings = {
        r"(?<!ORDER)(?<!GROUP) BY \w+": "",
        r"IN \?": "= ANY(?)",
        "FOR UPDATE$": "FOR NO KEY UPDATE",
        "SKIP LOCKED$": "FOR NO KEY UPDATE SKIP LOCKED",
        "FOR DELETE$": "FOR UPDATE SKIP LOCKED",
        "AND KEEP$": "FOR KEY SHARE",
        r"CLOCK\(\)": "EPOCH(clock_timestamp())",
        r"EPOCH\(": "date_part('epoch', ",
        r"LENGTH\(": "octet_length(",
    }
    last_notified = 0.0
    _listening: object = None

    @classmethod
    def placeholders(cls, sql: str) -> str:
        numbers = count(1)
        return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)

    def driver_cursor(self) -> Any:
        return psycopg.RawCursor(self.connection.connection)

    def adapt(self, value: Any) -> Any:
        if type(value) is list:
            return f"{{{values.dumps(value)[1:-1]}}}"  # Far quicker than the driver's own arrays.
        return value.isoformat() if isinstance(value, datetime) else value

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        if len(rows) == 1:
            return super().insert(table, columns, rows)
        sql = f"COPY {table} ({', '.join(columns)}) FROM STDIN"
        with self.connection.wrap_database_errors, self.cursor().copy(sql) as copy:
            for row in rows:
                copy.write_row(row)
        return None

    def begin(self, outermost: bool) -> None:
        if outermost and hasattr(self.connection, "is_dedicated"):
            # A queue's statistics are always stale, so the planner is kept to plain index scans,
            # which also mark dead entries so that the next one skips them. A node that freezes
            # here is cut off, or its locks would keep its jobs from being rescued.
            with self.connection.wrap_database_errors:
                self.connection.connection.pgconn.exec_(
                    b"BEGIN; SET LOCAL enable_sort = off; SET LOCAL jit = off;"
                    b"SET LOCAL enable_bitmapscan = off; SET LOCAL enable_seqscan = off;"
                    b"SET LOCAL lock_timeout = '%ds';"
                    b"SET LOCAL idle_in_transaction_session_timeout = %d"
                    % (lock_patience(), conf.settings().lease * 1000)
                )

    def reading(self) -> AbstractContextManager[None]:
        return self.transaction()

    def take_turn(self) -> None:
        self.execute(f"SELECT pg_advisory_xact_lock({TURN})")

    def dedicate(self) -> None:
        super().dedicate()
        patience = max(2, round(conf.settings().lease / 3))
        options = self.connection.settings_dict["OPTIONS"]
        options.pop("pool", None)
        options["isolation_level"] = psycopg.IsolationLevel.READ_COMMITTED
        for name in ("connect_timeout", "keepalives_idle", "keepalives_interval"):
            options.setdefault(name, patience)
        options.setdefault("tcp_user_timeout", patience * 1000)

    def ring(self, queue: str) -> None:
        super().ring(queue)
        if (now := time.monotonic()) - PostgreSQL.last_notified > COALESCE:
            PostgreSQL.last_notified = now
            with suppress(Error):
                self.execute("SELECT pg_notify('moul', ?)", queue)

    def listen(self) -> int | None:
        self.connection.ensure_connection()
        driver = self.connection.connection
        if self._listening is not driver:
            self._listening, self._heard = driver, set[str]()
            # A pooler makes up the process id, and would leave our LISTEN to its other clients.
            direct = self.column("SELECT pg_backend_pid()") == [driver.info.backend_pid]
            self.poll_interval = 0.5 if direct else Database.poll_interval
            if direct:
                driver.add_notify_handler(lambda notice: self._heard.add(notice.payload))
                self.execute("LISTEN moul")
        return int(driver.fileno())

    def heard(self) -> set[str]:
        pgconn = self.connection.connection.pgconn
        with self.connection.wrap_database_errors:
            pgconn.consume_input()
        heard, self._heard = self._heard, set()
        while notice := pgconn.notifies():
            heard.add(notice.extra.decode())
        return heard

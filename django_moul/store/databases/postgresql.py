"""PostgreSQL, with no session state that a pooler would mislay.

This is all that psycopg2 gets. `psycopg3.py` adds what only the newer driver can do.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any

from django.db.backends.postgresql.psycopg_any import IsolationLevel

from django_moul import compat, serialization
from django_moul.store.databases.base import LANE_ORDER, Database, batches
from django_moul.timing import timing

SCHEDULER_LOCK = 0x6D6F756C  # The key of an advisory lock: "moul" in ASCII.
ROWS_PER_INSERT = 100


class PostgreSQL(Database):
    spellings = {
        "by_id": "{}",
        "index": "",
        "in_list": "= ANY(?)",
        "for_update": "FOR NO KEY UPDATE",
        "skip_locked": "FOR NO KEY UPDATE SKIP LOCKED",
        "for_delete": "FOR UPDATE SKIP LOCKED",
        "epoch": "date_part('epoch', {})",
        "clock": "date_part('epoch', clock_timestamp())",
        "length": "octet_length({})",
    }
    placeholder = "%s"

    def lock_fronts(
        self, columns: str, source: str, *params: Any, lanes: list[str], depth: int
    ) -> Sequence[Any]:
        front = f"SELECT {columns} FROM {source} AND lane = name {LANE_ORDER} LIMIT ? @skip_locked"
        sql = f"SELECT front.* FROM unnest(?::text[]) AS name, LATERAL ({front}) AS front"
        return self.rows(sql, lanes, *params, depth)

    def insert(self, table: str, columns: tuple[str, ...], rows: Sequence[Sequence[Any]]) -> None:
        # Execute wrappers that add parameters, as django-pghistory's does, break `executemany`.
        placeholders = f"({', '.join('?' * len(columns))})"
        for some in batches(rows, ROWS_PER_INSERT):
            values = ", ".join([placeholders] * len(some))
            sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES {values}"
            self._run(sql, [value for row in some for value in row])

    def adapt(self, value: Any) -> Any:
        if type(value) is list:
            # An array's text is far quicker to send than the driver's own arrays.
            return f"{{{serialization.dumps(value)[1:-1]}}}"
        return value.isoformat() if isinstance(value, datetime) else value

    def moment(self, value: datetime | str) -> datetime:
        # Without USE_TZ, Django has the driver return local time.
        return (datetime.fromisoformat(value) if isinstance(value, str) else value).astimezone(UTC)

    def keep(self, ids: list[str]) -> list[str]:
        return self.column("SELECT id FROM moul_job WHERE id @in_list FOR KEY SHARE", ids)

    def begin(self, is_ours: bool) -> None:
        """Choose the isolation level, whatever the default of the server or the project.

        At a stricter one, a read made after taking a lock would miss the last holder's rows.
        """
        if not (is_ours and self.connection.settings_dict["AUTOCOMMIT"]):
            return  # The transaction is the project's.
        is_engine = hasattr(self.connection, "is_dedicated")
        self.start_transaction(_engine_settings() if is_engine else "")

    def start_transaction(self, settings: str) -> None:
        with self.connection.wrap_database_errors:
            self.cursor().execute(f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED;{settings}")

    def reading(self) -> AbstractContextManager[None]:
        return self.transaction()

    def lock_scheduler(self) -> None:
        self.execute(f"SELECT pg_advisory_xact_lock({SCHEDULER_LOCK})")

    def dedicate(self) -> None:
        super().dedicate()
        compat.leave_pool(self.connection)
        patience = timing().connection_wait
        options = self.connection.settings_dict["OPTIONS"]
        options["isolation_level"] = IsolationLevel.READ_COMMITTED
        for name in ("connect_timeout", "keepalives_idle", "keepalives_interval"):
            options.setdefault(name, patience)
        options.setdefault("tcp_user_timeout", patience * 1000)


def _engine_settings() -> str:
    return (
        # A queue's statistics are always stale, so the planner is kept to plain index scans. Those
        # also mark dead entries, so that the next scan skips them.
        "SET LOCAL enable_sort = off; SET LOCAL enable_bitmapscan = off;"
        "SET LOCAL enable_seqscan = off; SET LOCAL jit = off;"
        f"SET LOCAL lock_timeout = '{timing().row_wait}s';"
        # A frozen node is cut off, or its locks would keep its jobs from being rescued.
        f"SET LOCAL idle_in_transaction_session_timeout = {timing().lease * 1000:.0f}"
    )

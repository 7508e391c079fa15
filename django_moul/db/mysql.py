"""MySQL and MariaDB, where a statement that strays from its index waits on unrelated rows."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from django_moul.db.base import CHUNK, DUE, EVERY_VALUE, KEY_LOCKS, Database, Keys, chunks
from django_moul.timing import timing

STRIDE_ROWS = 100  # Reading this many index entries costs about as much as one more statement.
FIRST_LOCK_ROW = 2  # Earlier versions may have left a row 1.
LEAST_TIMEOUT_SECONDS = 10  # The driver's timeouts also end a statement that is merely slow.


class MySQL(Database):
    spellings = {
        "by_id": "{} FORCE INDEX (PRIMARY)",
        "index": "FORCE INDEX ({})",
        "in_list": "IN ?",
        "for_update": "FOR UPDATE",
        "skip_locked": "FOR UPDATE SKIP LOCKED",
        "for_delete": "FOR UPDATE SKIP LOCKED",
        "epoch": "1e-6 * TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {})",
        "clock": "1e-6 * TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
        "length": "LENGTH({})",
    }
    placeholder = "%s"
    # MariaDB lets a row's writer read its index entries without locking them. Another node's claim
    # may then lock one, and ours would have to wait for that.
    can_claim_changed_jobs = False
    # For a longer list MySQL trusts its statistics, in which one key, NULL, fills the table.
    keys_per_lookup = 150

    def adapt(self, value: Any) -> Any:
        return tuple(value or [None]) if type(value) is list else super().adapt(value)

    def distinct(
        self, column: str, source: str, *params: Any, after: str = "", most: int = EVERY_VALUE
    ) -> list[Any]:
        # MySQL would scan the whole index for the portable form, so we take the steps.
        # A caller that sets `most` expects many values, and one step can then pass several.
        stride = 1 if most == EVERY_VALUE else STRIDE_ROWS
        step = f"SELECT {column} FROM {source} AND {column} > ? ORDER BY {column} LIMIT {stride}"
        sql = f"SELECT DISTINCT {column} FROM ({step}) AS step ORDER BY {column}"
        found: list[Any] = []
        while len(found) < most:
            following = self.column(sql, *params, found[-1] if found else after)
            if not following:
                break
            found += following
        return found[:most]

    def _fronts(
        self, columns: str, source: str, order: str, keys: Keys, depth: int, locking: str
    ) -> Sequence[Any]:
        front = f"(SELECT {columns} FROM {source} ORDER BY {order} LIMIT ? {locking})"
        given = [value for key in keys for value in (*key, depth)]
        return self.rows(" UNION ALL ".join([front] * len(keys)), *given)

    def update_where(self, table: str, column: str, value: Any, where: str, *params: Any) -> None:
        # Update by id, since a search would wait for the neighbouring rows that others are adding.
        ids = self.column(f"SELECT id FROM {table} WHERE {where}", *params)
        self.update(ids, table=table, **{column: value})

    def delete(self, table: str, ids: list[Any]) -> None:
        # Given a list, MySQL scans a small table, whatever the hint, and waits for others' rows.
        for some in chunks(ids):
            given = " UNION ALL ".join(["SELECT ? AS wanted"] * len(some))
            joined = f"({given}) AS given STRAIGHT_JOIN @by_id({table}) ON id = wanted"
            self.execute(f"DELETE {table} FROM {joined}", *some)

    def lock_due(self, state: str, now: datetime) -> Sequence[tuple[str, str]]:
        # They are locked by id. A locking scan would keep the index entries of the rows that it
        # skips, and of one beyond its range, and could deadlock with whoever changes those rows.
        lock = """SELECT id, queue FROM @by_id(moul_job)
            WHERE id @in_list AND state = ? AND scheduled_at <= ? @skip_locked"""
        find = f"SELECT id FROM {DUE.format(state)} OFFSET ?"
        passed = 0
        while ids := self.column(find, now, CHUNK, passed):
            rows = self.rows(lock, ids, state, now)
            if rows or len(ids) < CHUNK:
                return rows
            passed += CHUNK
        return []

    def keep(self, ids: list[str]) -> list[str]:
        # Only completed jobs are locked, since MySQL's weakest lock would also hold up a node.
        rows = self.rows("SELECT id, state FROM @by_id(moul_job) WHERE id @in_list", ids)
        completed = [job_id for job_id, state in rows if state == "completed"]
        sql = "SELECT id FROM @by_id(moul_job) WHERE id @in_list LOCK IN SHARE MODE"
        kept = completed and self.column(sql, completed)
        return kept + [job_id for job_id, state in rows if state != "completed"]

    def _lock_numbers(self, numbers: list[int], *, wait: bool) -> list[int]:
        """Each lock is a row, since named locks do not end with the transaction."""
        locking = "@for_update" if wait else "@skip_locked"
        sql = f"SELECT id FROM @by_id(moul_lock) WHERE id @in_list ORDER BY id {locking}"
        ids = self.column(sql, [FIRST_LOCK_ROW + number for number in numbers])
        if not ids and self._add_lock_rows():
            return numbers
        if wait and not ids:  # Another node has added them since.
            return self._lock_numbers(numbers, wait=True)
        return [row - FIRST_LOCK_ROW for row in ids]

    def _add_lock_rows(self) -> bool:
        """Add and lock the rows if they are missing. Ones from a migration would go in a flush."""
        if self.rows("SELECT 1 FROM moul_lock WHERE id = ?", FIRST_LOCK_ROW):
            return False
        rows = ", ".join(f"({FIRST_LOCK_ROW + number})" for number in range(KEY_LOCKS))
        self.execute(f"INSERT INTO moul_lock (id) VALUES {rows} ON DUPLICATE KEY UPDATE id = id")
        return True

    def check_server(self) -> None:
        if not self.connection.features.has_select_for_update_skip_locked:
            raise ImproperlyConfigured(
                "Jobs need SKIP LOCKED, which this server lacks. Use MariaDB 10.6+ or MySQL 8+."
            )

    def prepare(self) -> None:
        self.check_server()
        self._add_lock_rows()  # Now, since nodes would have to wait for whichever added them.

    def dedicate(self) -> None:
        super().dedicate()
        options = self.connection.settings_dict["OPTIONS"]
        options["isolation_level"] = "read committed"
        for name in ("connect_timeout", "read_timeout", "write_timeout"):
            options.setdefault(name, max(LEAST_TIMEOUT_SECONDS, timing().idle_session))


@receiver(connection_created)
def _limit_waits(connection: Any, **kwargs: object) -> None:
    """Have a frozen node cut off, or its locks would keep its jobs from being rescued.

    This is no part of `init_command`, since PyMySQL allows only one statement there.
    """
    if connection.vendor == "mysql" and hasattr(connection, "is_dedicated"):
        limits = "SET wait_timeout = %s, innodb_lock_wait_timeout = %s"
        with connection.cursor() as cursor:
            cursor.execute(limits, [timing().idle_session, timing().row_wait])

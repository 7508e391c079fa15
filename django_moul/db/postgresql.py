"""PostgreSQL, with no session state that a pooler would mislay."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from typing import Any

from django.db.backends.postgresql.psycopg_any import IsolationLevel

from django_moul import compat, serialization
from django_moul.db.base import (
    LANE_ORDER,
    MAX_LISTED_IDS,
    MAX_VALUE_CHARACTERS,
    Database,
    Keys,
    Lanes,
    Types,
    chunks,
)
from django_moul.timing import timing

LOCK_CLASS = 0x6D6F756C  # The first half of each advisory lock's key: "moul" in ASCII.
ROWS_PER_INSERT = 100


class PostgreSQL(Database):
    """What works with both drivers. psycopg2 uses this class as it is."""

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
    own_values_per_update = MAX_LISTED_IDS

    def _fronts(
        self, columns: str, source: str, order: str, keys: Keys, depth: int, locking: str
    ) -> Sequence[Any]:
        names = [f"key_{index}" for index in range(len(keys[0]))]
        arrays = ["?::int[]" if isinstance(part, int) else "?::text[]" for part in keys[0]]
        each = f"unnest({', '.join(arrays)}) AS given({', '.join(names)})"
        source = source.replace("?", "{}").format(*names)
        front = f"SELECT {columns} FROM {source} ORDER BY {order} LIMIT ? {locking}"
        sql = f"SELECT front.* FROM {each}, LATERAL ({front}) AS front"
        return self.rows(sql, *map(list, zip(*keys, strict=True)), depth)

    def lane_heads(
        self, columns: str, source: str, *params: Any, lanes: Lanes, count: int, lock: bool
    ) -> list[Any]:
        # The lanes are stepped through only as far as the LIMIT needs.
        following = f"SELECT lane FROM {source} AND lane > name ORDER BY lane LIMIT 1"
        head = f"SELECT {columns} FROM {source} AND lane = name ORDER BY {LANE_ORDER} LIMIT 1"
        sql = f"""WITH RECURSIVE found(name, is_lane) AS (
                SELECT ?::text COLLATE "C", FALSE UNION ALL
                SELECT lane::text, TRUE FROM found, LATERAL ({following}) AS next WHERE lane <= ?
            ) SELECT head.* FROM found, LATERAL ({head} {"@skip_locked" if lock else ""}) AS head
            WHERE is_lane AND name != ALL(?::text[]) LIMIT ?"""
        given = (lanes.after, *params, lanes.last, *params, list(lanes.without), count)
        return list(self.rows(sql, *given))

    def _own_values(self, table: str, column: str, by_id: dict[Any, Any]) -> tuple[str, list[Any]]:
        # The values travel as JSON, and the table's row type gives them the column's type.
        row = f"COALESCE(?::jsonb -> id::text, jsonb_build_object('{column}', {column}))"
        rows = {str(key): {column: self.adapt(value)} for key, value in by_id.items()}
        expression = f"(jsonb_populate_record(NULL::{table}, {row})).{column}"
        return expression, [serialization.dumps(rows)]

    def as_table(self, columns: Types, rows: Sequence[Sequence[Any]]) -> tuple[str, list[Any]]:
        parts = [f"(one->>{at})::{columns[name]} AS {name}" for at, name in enumerate(columns)]
        sql = f"(SELECT {', '.join(parts)} FROM jsonb_array_elements(?::jsonb) AS one)"
        return sql, [serialization.dumps(rows)]

    def take(self, table: str, columns: str, which: str, *params: Any) -> Sequence[Any]:
        ids = f"ARRAY(SELECT id FROM {table} WHERE {which} @for_delete)"
        return self.rows(f"DELETE FROM {table} WHERE id = ANY({ids}) RETURNING {columns}", *params)

    def insert(self, table: str, columns: tuple[str, ...], rows: Sequence[Sequence[Any]]) -> None:
        """The engine sends rows as JSON, which takes one round trip and one plan for any number."""
        if len(rows) > 1 and hasattr(self.connection, "is_dedicated"):
            text = serialization.dumps([dict(zip(columns, row, strict=True)) for row in rows])
            if len(text) <= MAX_VALUE_CHARACTERS:
                listed = ", ".join(columns)
                given = f"SELECT {listed} FROM json_populate_recordset(NULL::{table}, ?)"
                self.execute(f"INSERT INTO {table} ({listed}) {given}", text)
                return
        self._insert(table, columns, rows)

    def _insert(self, table: str, columns: tuple[str, ...], rows: Sequence[Sequence[Any]]) -> None:
        # Execute wrappers that add parameters, as django-pghistory's does, break `executemany`.
        placeholders = f"({', '.join('?' * len(columns))})"
        for some in chunks(rows, ROWS_PER_INSERT):
            values = ", ".join([placeholders] * len(some))
            sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES {values}"
            self._run(sql, [value for row in some for value in row])

    def adapt(self, value: Any) -> Any:
        if type(value) is list:
            return _array_text(value)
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
        needs_settings = is_engine and not self._has_own_session
        self.start_transaction(_engine_settings("SET LOCAL") if needs_settings else "")

    @property
    def _has_own_session(self) -> bool:
        """Whether the session is known to be this connection's alone, and has our settings."""
        return False

    def start_transaction(self, settings: str) -> None:
        with self.connection.wrap_database_errors:
            self.cursor().execute(f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED;{settings}")

    def reading(self) -> AbstractContextManager[None]:
        return nullcontext() if self._has_own_session else self.transaction()

    def _lock_numbers(self, numbers: list[int], *, wait: bool) -> list[int]:
        each = "FROM unnest(?::int[]) AS number"
        if wait:
            self.execute(f"SELECT pg_advisory_xact_lock({LOCK_CLASS}, number) {each}", numbers)
            return numbers
        is_ours = f"pg_try_advisory_xact_lock({LOCK_CLASS}, number)"
        return self.column(f"SELECT number {each} WHERE {is_ours}", numbers)

    def dedicate(self) -> None:
        super().dedicate()
        compat.leave_pool(self.connection)
        patience = timing().connection_wait
        options = self.connection.settings_dict["OPTIONS"]
        options["isolation_level"] = IsolationLevel.READ_COMMITTED
        for name in ("connect_timeout", "keepalives_idle", "keepalives_interval"):
            options.setdefault(name, patience)
        options.setdefault("tcp_user_timeout", patience * 1000)


class Psycopg3(PostgreSQL):
    """The newer driver adds COPY, LISTEN and prepared statements."""

    placeholder = "${}"
    _examined: object = None  # The driver's connection that `tune_session` last looked at.
    _is_direct = False  # Whether that one reaches the server with no pooler in between.

    def driver_cursor(self) -> Any:
        return self.connection.Database.RawCursor(self.connection.connection)

    @property
    def _has_own_session(self) -> bool:
        return self._is_direct and self._examined is self.connection.connection

    def send(self, cursor: Any, sql: str, params: Sequence[Any]) -> None:
        # A prepared statement belongs to a session, which a pooler would swap. It also keeps its
        # first plan, which is right only under our own planner settings.
        cursor.execute(sql, params, prepare=None if self._has_own_session else False)

    def _insert(self, table: str, columns: tuple[str, ...], rows: Sequence[Sequence[Any]]) -> None:
        # COPY would bypass the project's execute wrappers.
        if len(rows) == 1 or (self.is_watched and self.connection.execute_wrappers):
            return super()._insert(table, columns, rows)
        sql = f"COPY {table} ({', '.join(columns)}) FROM STDIN"
        self.connection.validate_no_broken_transaction()
        with self.connection.wrap_database_errors, self.connection.cursor().copy(sql) as copy:
            for row in rows:
                copy.write_row(row)
        return None

    def tune_session(self) -> None:
        self.connection.ensure_connection()
        driver = self.connection.connection
        if self._examined is not driver:
            # A pooler makes up the process id, and would leave our LISTEN to its other clients.
            self._is_direct = self.column("SELECT pg_backend_pid()") == [driver.info.backend_pid]
            if self._is_direct:
                self.execute(f"SET plan_cache_mode = force_generic_plan; {_engine_settings('SET')}")
                driver.prepare_threshold = 1  # Django turns preparing off, for fear of poolers.
            self._examined = driver

    def can_listen(self) -> bool:
        self.tune_session()
        return self._is_direct

    def start_transaction(self, settings: str) -> None:
        """Through a cursor, the driver would spend a round trip on a BEGIN of its own."""
        psycopg = self.connection.Database
        session = self.connection.connection.pgconn
        if session.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            return
        with self.connection.wrap_database_errors:
            result = session.exec_(f"BEGIN ISOLATION LEVEL READ COMMITTED;{settings}".encode())
            if result.status != psycopg.pq.ExecStatus.COMMAND_OK:
                raise psycopg.OperationalError(result.error_message.decode(errors="replace"))


def _array_text(items: list[Any]) -> str:
    """An array's text is far quicker to send than the driver's own arrays."""
    listed = serialization.dumps(items)[1:-1]
    if "\\" in listed:  # In an array, JSON's escape for a tab would be read as the letter t.
        escaped = [item.replace("\\", "\\\\").replace('"', '\\"') for item in items]
        listed = ",".join(f'"{item}"' for item in escaped)
    return f"{{{listed}}}"


def _engine_settings(command: str) -> str:
    settings = {
        # A queue's statistics are always stale, so the planner is kept to plain index scans. Those
        # also mark dead entries, so that the next scan skips them.
        "enable_sort": "off",
        "enable_bitmapscan": "off",
        "enable_seqscan": "off",
        "jit": "off",
        "lock_timeout": f"'{timing().row_wait}s'",
        # A frozen node is cut off, or its locks would keep its jobs from being rescued.
        "idle_in_transaction_session_timeout": f"{timing().lease * 1000:.0f}",
    }
    return "; ".join(f"{command} {name} = {value}" for name, value in settings.items())

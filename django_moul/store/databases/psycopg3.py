"""PostgreSQL through psycopg 3, which adds COPY, LISTEN and prepared statements."""

from collections.abc import Sequence
from typing import Any

from django_moul.store.databases.postgresql import PostgreSQL


class Psycopg3(PostgreSQL):
    """The newer driver adds COPY, LISTEN and prepared statements."""

    placeholder = "${}"
    _examined: object = None  # The driver's connection that `can_listen` last looked at.
    _is_direct = False  # Whether that one reaches the server with no pooler in between.

    def driver_cursor(self) -> Any:
        return self.connection.Database.RawCursor(self.connection.connection)

    def send(self, cursor: Any, sql: str, params: Sequence[Any]) -> None:
        # A prepared statement belongs to a session, which a pooler would swap. It also keeps its
        # first plan, which is right only under the planner settings of our own transactions.
        has_own_session = self._is_direct and self._examined is cursor.connection
        may_prepare = has_own_session and self._afterwards is not None
        cursor.execute(sql, params, prepare=None if may_prepare else False)

    def insert(self, table: str, columns: tuple[str, ...], rows: Sequence[Sequence[Any]]) -> None:
        # COPY would bypass the project's execute wrappers.
        if len(rows) == 1 or (self.is_watched and self.connection.execute_wrappers):
            return super().insert(table, columns, rows)
        sql = f"COPY {table} ({', '.join(columns)}) FROM STDIN"
        self.connection.validate_no_broken_transaction()
        with self.connection.wrap_database_errors, self.connection.cursor().copy(sql) as copy:
            for row in rows:
                copy.write_row(row)
        return None

    def can_listen(self) -> bool:
        self.connection.ensure_connection()
        driver = self.connection.connection
        if self._examined is not driver:
            # A pooler makes up the process id, and would leave our LISTEN to its other clients.
            self._is_direct = self.column("SELECT pg_backend_pid()") == [driver.info.backend_pid]
            if self._is_direct:
                self.execute("SET plan_cache_mode = force_generic_plan")
                driver.prepare_threshold = 1  # Django turns preparing off, for fear of poolers.
            self._examined = driver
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

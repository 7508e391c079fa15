"""PostgreSQL through psycopg 3, which adds COPY, LISTEN and a quicker way to send statements."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from django_moul.store.databases.postgresql import PostgreSQL
from django_moul.store.databases.psycopg3_sender import Result, Sender, check


class Psycopg3(PostgreSQL):
    placeholder = "${}"
    _examined: object = None  # The driver's connection that `can_listen` last looked at.
    _sender: Sender | None = None  # Only a dispatcher has one, and only if there is no pooler.
    _is_deferring = False

    def driver_cursor(self) -> Any:
        self._send_deferred()
        return psycopg.RawCursor(self.connection.connection)

    def send(self, cursor: Any, sql: str, params: Sequence[Any]) -> None:
        cursor.execute(sql, params, prepare=False)

    def _run(self, sql: str, params: Sequence[Any], *, is_many: bool = False) -> Any:
        sender = self._sender_in_transaction()
        if sender and not is_many:
            self.connection.validate_no_broken_transaction()
            with self.connection.wrap_database_errors:
                statement = sender.statement(self._translate(sql, self.placeholder), params)
                if statement and self._is_deferring:
                    sender.deferred.append(statement)
                    return Result()
                if statement:
                    return sender.send(statement)
        return super()._run(sql, params, is_many=is_many)

    def insert(self, table: str, columns: tuple[str, ...], rows: Sequence[Sequence[Any]]) -> None:
        # COPY would bypass the project's execute wrappers.
        if len(rows) == 1 or (self.is_watched and self.connection.execute_wrappers):
            return super().insert(table, columns, rows)
        sql = f"COPY {table} ({', '.join(columns)}) FROM STDIN"
        self.connection.validate_no_broken_transaction()
        self._send_deferred()
        with self.connection.wrap_database_errors, self.connection.cursor().copy(sql) as copy:
            for row in rows:
                copy.write_row(row)
        return None

    def can_listen(self) -> bool:
        self.connection.ensure_connection()
        driver = self.connection.connection
        if self._examined is not driver:
            self._sender = None
            # A pooler makes up the process id, and would leave our LISTEN to its other clients.
            if self.column("SELECT pg_backend_pid()") == [driver.info.backend_pid]:
                self.execute("SET plan_cache_mode = force_generic_plan")
                self._sender = Sender(driver)
            self._examined = driver
        return self._sender is not None

    # Transactions

    @contextmanager
    def transaction(self, *, for_handler: bool = False) -> Iterator[None]:
        sender = self._sender
        is_outermost = not self.connection.in_atomic_block
        with super().transaction(for_handler=for_handler):
            if not (sender and is_outermost):
                yield
                return
            try:
                with self.connection.execute_wrapper(self._send_deferred_first):
                    yield
                if sender.deferred and not self.connection.needs_rollback:
                    with self.connection.wrap_database_errors:
                        sender.send(b"COMMIT")
            finally:
                sender.deferred.clear()

    @contextmanager
    def without_waiting(self) -> Iterator[None]:
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False

    def start_transaction(self, settings: str) -> None:
        begin = f"BEGIN ISOLATION LEVEL READ COMMITTED;{settings}".encode()
        driver = self.connection.connection
        sender = self._sender_in_transaction()
        if sender:
            sender.deferred.append(begin)
        elif driver.pgconn.transaction_status == TransactionStatus.IDLE:
            # Through a cursor, the driver would first send a BEGIN of its own.
            with self.connection.wrap_database_errors:
                check(driver, driver.pgconn.exec_(begin))

    def _sender_in_transaction(self) -> Sender | None:
        """A plan is kept, so it must be made under the settings of our own transactions."""
        sender = self._sender
        is_current = sender is not None and sender.driver is self.connection.connection
        return sender if is_current and self._afterwards is not None else None

    def _send_deferred(self) -> None:
        if self._sender:
            with self.connection.wrap_database_errors:
                self._sender.send()

    def _send_deferred_first(self, execute: Any, *arguments: Any) -> Any:
        """The ORM's statements must not overtake those that we have put off."""
        self._send_deferred()
        return execute(*arguments)

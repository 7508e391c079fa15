"""The `sqlite3` connection and cursor that the project's SQLite aliases get.

They do two things before a statement that needs the write lock:

- They end the connection's unfinished reads, keeping their rows. A half-read cursor, as in a loop
  over `iterator()`, pins the database as it was. Once anyone else commits, which a worker often
  does, SQLite refuses that connection's writes at once with "database is locked".
- They join the queue for the lock that `write_lock.py` describes.
"""

import pickle
import re
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import IO, Any, Self
from weakref import WeakSet

from django_moul.db.sqlite import write_lock

CHUNK_ROWS = 2000
DRIVER_TIMEOUT_SECONDS = 5
AT_ONCE_SECONDS = 0.1  # A write that is refused sooner than this did not wait for the lock.

STALE_READ = (
    "This transaction read before it asked to write, and another connection got there first. "
    "Under ATOMIC_REQUESTS that can happen to a GET view: make it a POST, or mark it "
    "@transaction.non_atomic_requests and put its writes in transaction.atomic(). "
    "OPTIONS['transaction_mode'] = 'IMMEDIATE' cures every case, but pages then run one at a time."
)

_STATEMENT = re.compile(
    r"""(?: \s | --[^\n]* | /\*.*?\*/ )*+
    (?: (?P<write> INSERT | UPDATE | DELETE | REPLACE | CREATE | DROP | ALTER | ANALYZE | VACUUM
                 | BEGIN \s+ (?: IMMEDIATE | EXCLUSIVE )
                 | WITH \b .* \b (?: INSERT | UPDATE | DELETE | REPLACE ) \s )
      | (?P<begin> BEGIN )
    )""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


class Connection(sqlite3.Connection):
    writer: write_lock.Writer
    readers: "WeakSet[Cursor]"
    is_set_up = False
    _has_written = False

    def __new__(cls, database: Any, *args: Any, **kwargs: Any) -> Self:
        # The `__init__` of a project's class may call the driver's directly, and so skip ours.
        self = super().__new__(cls)
        self.writer = write_lock.Writer(database, kwargs.get("timeout", DRIVER_TIMEOUT_SECONDS))
        self.readers = WeakSet()
        return self

    @property
    def holds_write_lock(self) -> bool:
        return self._has_written and self.in_transaction

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        return super().cursor(extended(factory, Cursor) if isinstance(factory, type) else factory)

    def commit(self) -> None:
        try:
            super().commit()
        finally:
            self.note_progress()

    def rollback(self) -> None:
        try:
            super().rollback()
        finally:
            self.note_progress()

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._has_written = False
            self.writer.close()

    def note_progress(self) -> None:
        """Let the next writer go if the last call ended the transaction, in whatever way."""
        if self._has_written and not self.in_transaction:
            self._has_written = False
            self.writer.finish()

    def finish_reads(self) -> None:
        if self.readers:
            for cursor in list(self.readers):
                cursor.finish_reading()

    def first_write(self, write: Callable[[], object]) -> None:
        """Run the statement that takes the write lock."""
        self.finish_reads()
        may_have_read = self.in_transaction
        # A transaction that has read must not wait: the writer ahead may be waiting for it to end.
        self.writer.queue_up(may_wait=not may_have_read)
        start = time.monotonic()
        try:
            write()
            self._has_written = True
        except sqlite3.OperationalError as error:
            is_at_once = time.monotonic() < start + AT_ONCE_SECONDS
            if may_have_read and is_at_once and "database is locked" in str(error):
                error.args = (f"{error}. {STALE_READ}",)
            raise
        finally:
            self.writer.stop_waiting()
            if not self._has_written:
                self.writer.finish()


class Cursor(sqlite3.Cursor):
    connection: Connection
    _unread: Iterator[Any] | None = None  # Once the statement has been ended early, its rows.

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        return self._run(super().execute, sql, parameters)

    def executemany(self, sql: str, parameters: Any, /) -> Self:
        return self._run(super().executemany, sql, parameters)

    def _run(self, execute: Callable[[str, Any], object], sql: str, parameters: Any) -> Self:
        def write() -> None:
            execute(sql, parameters)
            if self.description:  # With RETURNING, it commits only when its rows have been read.
                self._unread = iter(sqlite3.Cursor.fetchall(self))

        connection = self.connection
        connection.note_progress()
        connection.readers.discard(self)
        self._unread = None
        statement = None if connection.holds_write_lock else _STATEMENT.match(sql)
        try:
            if statement and statement["write"]:
                connection.first_write(write)
                return self
            if statement:  # A transaction would go on seeing what the unfinished reads see.
                connection.finish_reads()
            execute(sql, parameters)
            if self.description:
                connection.readers.add(self)
            return self
        finally:
            connection.note_progress()

    def finish_reading(self) -> None:
        self.connection.readers.discard(self)
        self._unread = iter(_UnreadRows(self))

    def close(self) -> None:
        self.connection.readers.discard(self)
        self._unread = None
        super().close()

    def __next__(self) -> Any:
        return super().__next__() if self._unread is None else next(self._unread)

    def fetchone(self) -> Any:
        return super().fetchone() if self._unread is None else next(self._unread, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        size = self.arraysize if size is None else size
        if self._unread is None:
            return super().fetchmany(size)
        return list(islice(self._unread, size))

    def fetchall(self) -> list[Any]:
        self.connection.readers.discard(self)
        return super().fetchall() if self._unread is None else list(self._unread)


class _UnreadRows:
    """The rest of a cursor's rows. All but a chunk go to a file, since they may be millions."""

    def __init__(self, cursor: sqlite3.Cursor) -> None:
        self._chunks: list[list[Any] | int] = []  # Rows, or where in the file they are.
        self._file: IO[bytes] | None = None
        self._error: Exception | None = None
        try:
            while rows := sqlite3.Cursor.fetchmany(cursor, CHUNK_ROWS):
                self._chunks.append(self._set_aside(rows) if self._chunks else rows)
        except Exception as error:  # It belongs to the reader, not to the write that brought us.
            self._error = error

    def __iter__(self) -> Iterator[Any]:
        for chunk in self._chunks:
            if isinstance(chunk, list):
                yield from chunk
            else:
                assert self._file
                self._file.seek(chunk)
                yield from pickle.load(self._file)
        if self._error:
            raise self._error

    def __del__(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()

    def _set_aside(self, rows: list[Any]) -> list[Any] | int:
        try:
            pickled = pickle.dumps(rows)
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            offset = self._file.tell()
            return offset if self._file.write(pickled) == len(pickled) else rows
        except Exception:  # With a full disk, or values that do not pickle, memory must do.
            return rows


def can_extend(factory: object) -> bool:
    """False of a function, and of another driver's class, such as SQLCipher's."""
    return isinstance(factory, type) and issubclass(factory, sqlite3.Connection)


@lru_cache(maxsize=16)
def extended(given: type, ours: type) -> type:
    """The class that Django or the project asked for, with ours between it and the driver's."""
    if issubclass(ours, given):
        return ours
    return given if issubclass(given, ours) else type(given.__name__, (given, ours), {})

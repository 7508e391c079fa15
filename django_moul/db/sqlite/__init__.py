"""SQLite, where the site and the nodes share one file and its one write lock.

- `aliases.py` sets up the project's connections, so that its code works beside a worker.
- `driver.py` is the connection and cursor that they get.
- `write_lock.py` puts the writers in order.
- `checkpoint.py` keeps the write-ahead log short.

SQLite rewrites a whole row when any column changes length, as one does at each claim and outcome.
So a job's long arguments go in a table of their own, and its column holds a marker in their place.
The token `@args` follows the marker, and so do `Job.args` and its lookups.
"""

import sqlite3
import time
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, OperationalError

from django_moul import serialization
from django_moul.db.base import LONG_CHARACTERS, Database, Keys, Types
from django_moul.db.sqlite import aliases, driver, write_lock
from django_moul.db.sqlite.checkpoint import Checkpointer
from django_moul.fields import STORED_APART

ENGINE_TIMEOUT_SECONDS = 10  # The engine tries again anyway, and a stop has to wait this long.
LAST_CHECKPOINT_MILLISECONDS = 500
WAL_SWITCH_SECONDS = 60
WAL_RETRY_SECONDS = 0.01

MARKER = f"'{STORED_APART}'"
IS_UNUSED = f"NOT EXISTS (SELECT 1 FROM moul_job WHERE id = job_id AND args = {MARKER})"


class SQLite(Database):
    spellings = {
        "by_id(moul_job)": "moul_job INDEXED BY sqlite_autoindex_moul_job_1",
        "by_id": "{}",
        "index": "INDEXED BY {}",
        "in_list": "IN (SELECT value FROM json_each(?))",
        "for_update": "",
        "skip_locked": "",
        "for_delete": "",
        "epoch": "-210866760000 + 86400 * julianday({})",
        "length": "LENGTH({})",
        "length(args)": f"CASE args WHEN {MARKER} THEN {LONG_CHARACTERS} ELSE LENGTH(args) END",
        "args": f"""CASE args WHEN {MARKER} THEN (
            SELECT apart.args FROM moul_long_arguments apart WHERE job_id = moul_job.id
        ) ELSE args END""",
    }
    has_one_writer = True

    def adapt(self, value: Any) -> Any:
        return serialization.dumps(value) if type(value) is list else super().adapt(value)

    def driver_cursor(self) -> Any:
        # With the write lock held, the cursor of `driver.py` has nothing to add but its cost.
        opened = self.connection.connection
        return sqlite3.Cursor(opened) if self._holds_write_lock else opened.cursor()

    def many_rows(self, columns: str, source: str, *params: Any) -> Sequence[Any]:
        # The driver gives up the GIL for each row, and would wait for it with the write lock held.
        # So the rows come back as one text.
        rows = f"SELECT json_array({columns}) AS one FROM {source}"
        (text,) = self.column(f"SELECT group_concat(one) FROM ({rows})", *params)
        return serialization.loads(f"[{text or ''}]")  # type: ignore[no-any-return]

    def _fronts(
        self, columns: str, source: str, order: str, keys: Keys, depth: int, locking: str
    ) -> Sequence[Any]:
        parts = [f"json_extract(given, '$[{index}]')" for index in range(len(keys[0]))]
        source = source.replace("?", "{}").format(*parts)
        front = f"SELECT rowid FROM {source} ORDER BY {order} LIMIT ?"
        each = "(SELECT value AS given FROM json_each(?))"
        joined = f"{each} CROSS JOIN moul_job ON moul_job.rowid IN ({front}) ORDER BY {order}"
        return self.many_rows(columns, joined, list(keys), depth)

    def as_table(self, columns: Types, rows: Sequence[Sequence[Any]]) -> tuple[str, list[Any]]:
        parts = [f"json_extract(one.value, '$[{at}]') AS {name}" for at, name in enumerate(columns)]
        return f"(SELECT {', '.join(parts)} FROM json_each(?) AS one)", [serialization.dumps(rows)]

    def insert(self, table: str, columns: tuple[str, ...], rows: Sequence[Sequence[Any]]) -> None:
        if table == "moul_job":
            index = columns.index("args")
            if any(len(row[index]) >= LONG_CHARACTERS for row in rows):
                with self.transaction():
                    rows = [self._store_long_arguments(columns, row) for row in rows]
                    super().insert(table, columns, rows)
                return
        super().insert(table, columns, rows)

    def _store_long_arguments(self, columns: tuple[str, ...], row: Sequence[Any]) -> Sequence[Any]:
        """Returns the row to insert for the job."""
        job = dict(zip(columns, row, strict=True))
        if len(job["args"]) >= LONG_CHARACTERS:
            sql = "REPLACE INTO moul_long_arguments (job_id, args) VALUES (?, ?)"
            self.execute(sql, job["id"], job["args"])
            job["args"] = STORED_APART
        return tuple(job.values())

    def update(
        self, ids: Collection[Any], only: str = "", *params: Any, table: str = "moul_job", **to: Any
    ) -> int:
        count = super().update(ids, only, *params, table=table, **to)
        if table == "moul_job" and to.get("args"):  # The old ones may have held a secret.
            self._delete_unused_arguments(list(ids))
        return count

    def _delete_unused_arguments(self, ids: list[str]) -> None:
        self.execute(f"DELETE FROM moul_long_arguments WHERE job_id @in_list AND {IS_UNUSED}", ids)

    def clock(self) -> float:
        return time.time()

    def begin(self, is_ours: bool) -> None:
        if not self._holds_write_lock:
            # Take the lock now: a transaction that has read cannot wait for it.
            self.execute("UPDATE moul_lock SET id = id WHERE 0")

    def yield_write_lock(self) -> None:
        # A node needs no reminder, since it yields before each of its writes.
        if self.connection.in_atomic_block or write_lock.is_node():
            return
        self.connection.ensure_connection()
        if isinstance(self.connection.connection, driver.Connection):
            self.connection.connection.writer.yield_to_others()

    def dedicate(self) -> None:
        super().dedicate()
        options = self.connection.settings_dict["OPTIONS"]
        options["transaction_mode"] = "IMMEDIATE"
        options["timeout"] = ENGINE_TIMEOUT_SECONDS
        # A statement that changes many rows keeps an undo log, which would go to a temporary file.
        pragmas = [*aliases.pragmas(self.connection), "PRAGMA temp_store=MEMORY"]
        if not self._project_set("journal_mode") or self._project_set("wal"):
            # In WAL mode a power cut can then undo a claim or an outcome, which repeats a job.
            pragmas.append("PRAGMA synchronous=NORMAL")
        options["init_command"] = ";".join([options.get("init_command", ""), *pragmas])

    def prepare(self) -> None:
        if self.connection.is_in_memory_db():
            raise ImproperlyConfigured(
                "A worker cannot share an in-memory database; in tests use testing.drain()."
            )
        settings = self.connection.settings_dict
        is_test = str(settings["NAME"]) == str(settings["TEST"].get("NAME"))
        if not is_test and not self._project_set("journal_mode"):
            self._switch_to_wal()

    def maintain(self) -> None:
        self._checkpointer.run_if_due()

    def prune(self) -> None:
        # Long arguments are left behind when the project overwrites them, perhaps to erase them.
        # They are looked for first, since a DELETE would take the write lock even to find none.
        unused = self.column(f"SELECT job_id FROM moul_long_arguments WHERE {IS_UNUSED}")
        if unused:
            self._delete_unused_arguments(unused)

    def finish(self) -> None:
        # A stop must stay short, so if the site keeps the lock the log stays as it is.
        with suppress(Error), closing(self.connection):
            self.execute(f"PRAGMA busy_timeout={LAST_CHECKPOINT_MILLISECONDS}")
            self._checkpointer.run()

    @property
    def _holds_write_lock(self) -> bool:
        return getattr(self.connection.connection, "holds_write_lock", False)

    @cached_property
    def _checkpointer(self) -> Checkpointer:
        return Checkpointer(self.connection, self.transaction)

    def _project_set(self, word: str) -> bool:
        return aliases.project_set(self.connection, word)

    def _switch_to_wal(self) -> None:
        deadline = time.monotonic() + WAL_SWITCH_SECONDS
        while True:  # The switch does not wait for other connections, whatever the timeout.
            try:
                self.rows("PRAGMA journal_mode=WAL")
                return
            except OperationalError as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(WAL_RETRY_SECONDS)

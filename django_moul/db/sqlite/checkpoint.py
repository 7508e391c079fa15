"""Copying commits from the write-ahead log into the database's main file.

Until that is done the log grows, and a copy of the main file alone lacks them.
"""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from typing import Any

from django_moul.db.notify import folders

# A commit that overwrites the log is quicker than one that lengthens it, and the log starts again
# from its beginning after a checkpoint. So nodes aim for one whenever it holds this many pages.
AIM_PAGES = 1000
LONG_LOG_BYTES = 2**23  # A longer log is checkpointed at once, and cut back to this length.
BACKSTOP_PAGES = 25_000  # With no node running, SQLite itself checkpoints a log of this length.
QUIET_SECONDS = 0.5  # Writes have stopped when the log has not changed for this long.
LONGEST_GAP_SECONDS = 5  # Between checkpoints, while writes do not stop.


class Checkpointer:
    def __init__(
        self, connection: Any, writing: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """`writing` holds the file's write lock."""
        self._connection = connection
        self._path = folders.sqlite_file(connection.settings_dict["NAME"])
        self._writing = writing
        self._changed_at: int | None = None  # The log's modification time, at the last look.
        self._unchanged_since = self._last_run = time.monotonic()
        self._gap = QUIET_SECONDS  # From the last checkpoint until the next is due.
        self._is_copied = False

    def run_if_due(self) -> None:
        try:
            log = os.stat(f"{self._path}-wal")
        except FileNotFoundError:
            return
        now = time.monotonic()
        if log.st_mtime_ns != self._changed_at:
            self._changed_at = log.st_mtime_ns
            self._unchanged_since = now
            self._is_copied = not log.st_size
            if log.st_size > LONG_LOG_BYTES or now > self._last_run + self._gap:
                self.run()
        elif not self._is_copied and now > self._unchanged_since + QUIET_SECONDS:
            self._is_copied = self.run()
            self._unchanged_since = now

    def run(self) -> bool:
        """False if a reader still needs the main file as it was, so that some commits are left."""
        elapsed = time.monotonic() - self._last_run
        self._last_run += elapsed
        # Builds with the WAL-reset bug can corrupt the file if someone writes during a checkpoint.
        # So one connection holds the write lock while another, which may not hold it, copies.
        # The second is opened as the first was, since the file may need a driver and a key.
        with closing(self._connection.copy()) as other, other.cursor() as cursor, self._writing():
            is_busy, pages, copied = cursor.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
        self._gap = min(elapsed * AIM_PAGES / max(pages, 1), LONGEST_GAP_SECONDS)
        return bool(not is_busy and copied == pages)


def has_wal_reset_bug(version: tuple[int, int, int] = sqlite3.sqlite_version_info) -> bool:
    fixed_in = {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}.get(version[:2], (3, 51, 3))
    return version < fixed_in

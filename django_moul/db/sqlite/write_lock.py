"""Sharing a SQLite file's one write lock.

SQLite keeps no queue. A writer that finds the file locked sleeps and tries again, for longer each
time, so the lock is often free while its waiters sleep, and a busy writer starves the others.
Two things are added in front of it:

- The threads of a node queue at a plain lock, the *thread lock*, so that only one asks SQLite.
- Every writer *announces* itself (`Announcer`). A node stands back for other processes' writers,
  so the site never waits behind a whole drain.

Both only put writers in order. SQLite's lock still decides, so whatever goes wrong here (no folder,
no `flock`, a thread lock that is not released) costs time and nothing else.
"""

import os
import threading
import time

from django_moul.db.notify import folders

try:
    import fcntl
except ImportError:  # Windows, where writers go unannounced.
    fcntl = None  # type: ignore[assignment]

# After this long a thread stops waiting for the thread lock, and waits in SQLite as usual.
LONGEST_QUEUE_SECONDS = 1

SQLITE_NAP_SECONDS = 0.001  # A waiter's shortest sleep in SQLite. Looking more often gains nothing.
POLL_SECONDS = 0.0001
QUIET_POLLS = 8  # A site that writes in a loop is unannounced between writes, but not for so long.
OTHERS_SHARE = 9  # While others keep writing, they get this many times as long as a node.
LONGEST_YIELD_SECONDS = 0.1
REOPEN_SECONDS = 0.1  # The folder for announcements may appear, or be replaced, at any time.

_is_node = False


def act_as_node() -> None:
    """From now on this process's writers queue up, and yield to those of other processes."""
    global _is_node
    _is_node = True


def is_node() -> bool:
    return _is_node


class _File:
    """What this process's connections to one file share."""

    def __init__(self) -> None:
        self.thread_lock = threading.Lock()
        self.last_hold = 0.0  # Seconds for which one of them last held the write lock.
        self.yield_again_at = 0.0


_files: dict[str, _File] = {}


class Writer:
    """One connection, as one of a file's writers."""

    def __init__(self, name: object, timeout: float) -> None:
        """`name` and `timeout` are those that the driver is given."""
        self.is_engines = False
        self._has_thread_lock = False
        folder = folders.beside(name)
        self._file = _files.get(folder) or _files.setdefault(folder, _File())
        self._announcer = Announcer(folder)
        self._timeout = min(max(timeout, 0), LONGEST_QUEUE_SECONDS)
        self._began_at = 0.0

    def queue_up(self, *, may_wait: bool) -> None:
        """Call this before the statement that takes the lock, and `stop_waiting` after it."""
        if _is_node and may_wait and not self._has_thread_lock:
            self._has_thread_lock = self._file.thread_lock.acquire(timeout=self._timeout)
            self.yield_to_others()
        self._announcer.announce()

    def stop_waiting(self) -> None:
        self._announcer.withdraw()
        self._began_at = time.monotonic()

    def finish(self) -> None:
        """The connection has let go of the lock, or has failed to get it."""
        self._file.last_hold = time.monotonic() - self._began_at
        self._release_thread_lock()

    def close(self) -> None:
        self._release_thread_lock()
        self._announcer.close()

    def yield_to_others(self) -> None:
        """Wait until other processes have stopped writing, or have had their share of the time."""
        file = self._file
        start = now = time.monotonic()
        if now < file.yield_again_at:
            return
        if self._announcer.sees_others():
            # A waiter's naps double, so it may have lost twice the time that we held the lock.
            share_ends = start + (2 * file.last_hold + SQLITE_NAP_SECONDS) * OTHERS_SHARE
            quiet_polls = 0
            while quiet_polls < QUIET_POLLS and now < start + LONGEST_YIELD_SECONDS:
                time.sleep(POLL_SECONDS)
                now = time.monotonic()
                quiet_polls = 0 if self._announcer.sees_others() else quiet_polls + 1
                if quiet_polls and now > share_ends:
                    break
        # The node's own share, without which a site that never pauses would starve it.
        file.yield_again_at = now + max(SQLITE_NAP_SECONDS, (now - start) / OTHERS_SHARE / 2)

    def _release_thread_lock(self) -> None:
        if self._has_thread_lock:
            self._has_thread_lock = False
            self._file.thread_lock.release()

    __del__ = _release_thread_lock  # A thread may end without closing its connection.


class Announcer:
    """How a writer shows other processes that it wants the write lock.

    It holds a shared `flock` on the folder beside the database, which ends with its process. Anyone
    can tell that there is such a writer by failing to get an exclusive one. With no folder or no
    `flock`, it sees and shows nothing. It is for one thread at a time.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._descriptor: int | None = None
        self._reopen_at = 0.0

    def announce(self) -> None:
        if self._open():
            self._try_flock(fcntl.LOCK_SH)

    def withdraw(self) -> None:
        if self._descriptor is not None:
            self._try_flock(fcntl.LOCK_UN)

    def sees_others(self) -> bool:
        if not self._open():
            return False
        if not self._try_flock(fcntl.LOCK_EX):
            return True
        self.withdraw()
        return False

    def close(self) -> None:
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = close

    def _open(self) -> bool:
        now = time.monotonic()
        if fcntl and now > self._reopen_at:
            self._reopen_at = now + REOPEN_SECONDS
            self.close()
            try:
                self._descriptor = os.open(self._folder, os.O_RDONLY)
            except OSError:
                return False
        return self._descriptor is not None

    def _try_flock(self, mode: int) -> bool:
        """False if someone else's lock is in the way."""
        assert self._descriptor is not None
        try:
            fcntl.flock(self._descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # This file system has no such locks, so nobody holds one.
            pass
        return True


def _leave_node() -> None:
    """A handler's forked child has none of the threads that would release a thread lock."""
    global _is_node
    _is_node = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_node)

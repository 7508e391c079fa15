"""Waiting for a connection, when the node may open no more or the server refuses one.

Neither is the job's fault, so the wait does not count against its timeout. While a server refuses,
the node claims nothing, so that a long spell costs only the jobs that had already started.
"""

import errno
import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import OperationalError, connections

from django_moul import compat, models
from django_moul.flows.running_job import RunningJob
from django_moul.jobs.context import CURRENT

logger = logging.getLogger("django_moul")

CHECK_SECONDS = 0.5  # How often a waiting job looks at whether it has been told to stop.
STALL_SECONDS = 1  # With no permit given back for this long, the holders may need the waiters.
# The pauses between a job's tries at a server. They are few, since an account may be locked after
# many wrong passwords.
PAUSES_SECONDS = (0.1, 0.2, 0.4, 0.8, 1.5, 3, 6, 6, 6, 6)
PROBE_SECONDS = 0.5

# Drivers give no code for a failure to connect, so these are the servers' and PgBouncer's words.
_IS_FULL = re.compile("too many|slots are reserved|no more connections|max_user_connections", re.I)

_lock = threading.Lock()
_refusing: set[str] = set()  # The aliases on which the last try to connect failed.
_probing: set[str] = set()


class ConnectionLimit:
    """A job takes one of these permits before it connects, and keeps it until it ends or closes."""

    def __init__(self, size: int, *, can_grow: bool) -> None:
        self._size = size
        self._can_grow = can_grow
        self._lock = threading.Lock()
        self._holders: dict[object, RunningJob | None] = {}
        self._waiting: dict[object, tuple[RunningJob | None, threading.Event]] = {}
        self._moved_at = 0.0

    def enter(self, holder: object) -> None:
        job = CURRENT.get(None)
        with self._lock:
            # A job that queries from a second thread must not wait for itself.
            has_permit = holder in self._holders or (job and job in self._holders.values())
            if has_permit or len(self._holders) < self._size:
                self._holders[holder] = job
                self._moved_at = time.monotonic()
                return
            admitted = threading.Event()
            self._waiting[holder] = (job, admitted)
        with _timeout_paused(job):
            while not admitted.wait(CHECK_SECONDS):
                with self._lock:
                    if holder in self._waiting and _should_stop(job):
                        del self._waiting[holder]
                        raise OperationalError("The job was stopped as it waited for a connection.")
                    self._break_stall()

    def leave(self, holder: object) -> None:
        with self._lock:
            self._holders.pop(holder, None)
            if self._waiting and len(self._holders) < self._size:
                self._admit(next(iter(self._waiting)))

    def _break_stall(self) -> None:
        """Let the newest waiter in: it is the likeliest to be a child that a holder awaits.

        Each extra permit takes longer than the last, so that slow holders cannot fill the server.
        """
        patience = STALL_SECONDS * (len(self._holders) - self._size + 1)
        if self._can_grow and self._waiting and time.monotonic() > self._moved_at + patience:
            self._admit(next(reversed(self._waiting)))

    def _admit(self, holder: object) -> None:
        job, admitted = self._waiting.pop(holder)
        self._holders[holder] = job
        self._moved_at = time.monotonic()
        admitted.set()


def can_serve_handlers() -> bool:
    """False while a job that started now would be likely to fail for want of a connection."""
    return not _refusing and has_descriptors()


def has_descriptors() -> bool:
    """False if the process can open no more files or sockets."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno not in (errno.EMFILE, errno.ENFILE)
    return True


def connect_patiently(wrapper: Any, connect: Callable[[], None]) -> None:
    """Each try asks the backend for its parameters again, since a password may be a token."""
    pauses = iter(PAUSES_SECONDS)
    while True:
        try:
            connect()
        except wrapper.Database.OperationalError as error:
            if wrapper.connection is not None or not _will_pass(wrapper.alias, error):
                raise
            _note_refusal(wrapper.alias, error)
            pause = next(pauses, None)
            if pause is None or not _sleep_unless_stopped(pause):
                raise
        else:
            _refusing.discard(wrapper.alias)
            return


def _sleep_unless_stopped(seconds: float) -> bool:
    job = CURRENT.get(None)
    wake_at = time.monotonic() + seconds
    with _timeout_paused(job):
        while not _should_stop(job) and (left := wake_at - time.monotonic()) > 0:
            time.sleep(min(left, CHECK_SECONDS))
    return not _should_stop(job)


def _should_stop(job: RunningJob | None) -> bool:
    return job is not None and (job.is_stopping or job.has_ended)


@contextmanager
def _timeout_paused(job: RunningJob | None) -> Iterator[None]:
    time_left = math.inf
    with _lock:  # Two of a job's threads may wait at once, and only one may put its deadline back.
        if job and not job.is_stopping:
            time_left = job.deadline - time.monotonic()
            job.deadline = math.inf
    try:
        yield
    finally:
        if job and time_left < math.inf:
            job.deadline = time.monotonic() + time_left


def _will_pass(alias: str, error: Exception) -> bool:
    """Another database may be down for good, and a handler may know what to do about that."""
    return alias == models.alias() or bool(_IS_FULL.search(str(error)))


def _note_refusal(alias: str, error: Exception) -> None:
    with _lock:
        _refusing.add(alias)
        if alias not in _probing:
            _probing.add(alias)
            threading.Thread(target=_probe, args=[alias, error], daemon=True).start()


def _probe(alias: str, error: Exception) -> None:
    """Find out when the server takes connections again, since the jobs may all stop trying."""
    wrapper: Any = connections.create_connection(alias)
    compat.leave_pool(wrapper)
    # Logged here and not on the job's thread, where a log handler might need the connection.
    with suppress(Exception):
        reason = " ".join(str(error).split())
        logger.warning("Claiming no jobs until handlers can connect to %r: %s", alias, reason)
    connections.close_all()
    while _is_refused(wrapper):
        time.sleep(PROBE_SECONDS)
    with _lock:
        _refusing.discard(alias)
        _probing.discard(alias)


def _is_refused(wrapper: Any) -> bool:
    try:
        wrapper.get_new_connection(wrapper.get_connection_params()).close()
    except Exception as error:
        return _will_pass(wrapper.alias, error)
    return False

"""Running the project's log handlers and signal receivers where they can do no harm.

They may block, raise or use the ORM. On an event loop, the dispatcher or the thread that renews
leases, any of those would cost jobs. So a worker process has one thread for log records and one
for receivers, and the engine's threads only hand work to them.
"""

import logging
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial

from django.db import close_old_connections
from django.dispatch import Signal

from django_moul import compat, models
from django_moul.core.threads import SerialExecutor, is_this_thread_protected, protect_this_thread
from django_moul.db import Database

logger = logging.getLogger("django_moul")

# The loggers that are used on the engine's threads. A filter does not apply to a logger's children.
LOGGERS = ("django_moul", "django_moul.jobs", "django.db.backends", "asyncio")
MAX_BACKLOG = 1000  # Calls that may wait for one of the threads.
PATIENCE_SECONDS = 1  # A call that waits this long is late, and one that takes as long is blocked.

# Tells a receiver or a log handler the worker of the job whose ending it is hearing of.
ABOUT: ContextVar[str | None] = ContextVar("django_moul.about", default=None)


def about(worker: str | None, report: Callable[[], object]) -> None:
    """Call a function that logs, or sends a signal, about one of this worker's jobs."""
    token = ABOUT.set(worker)
    try:
        report()
    finally:
        ABOUT.reset(token)


def announce(db: Database, signal: Signal, ids: list[str]) -> None:
    """Send a signal about jobs that this transaction has changed, unless it is rolled back."""
    if ids and signal.receivers:
        # Read now: by the time a receiver runs, a job may have moved on or been deleted.
        jobs = list(models.Job.objects.filter(pk__in=ids))
        db.afterwards(partial(_after_commit, db, signal, jobs))


def _after_commit(db: Database, signal: Signal, jobs: list["models.Job"]) -> None:
    """Our own block has ended, but it may have been only a savepoint in the caller's."""
    if compat.is_in_test_transaction_only(db.connection):
        _send(signal, jobs)
    else:
        db.connection.on_commit(partial(_send, signal, jobs))


def _send(signal: Signal, jobs: list["models.Job"]) -> None:
    for job in jobs:
        tell = partial(about, job.worker, partial(signal.send_robust, models.Job, job=job))
        if signal_thread.is_running:
            signal_thread.call_soon(tell)
        else:  # This process is no worker, so receivers hold up nobody but their caller.
            tell()


class CallbackThread(SerialExecutor):
    def __init__(self, work: str) -> None:
        super().__init__()
        self._work = work
        self._is_dropping = False
        self._lag = 0.0

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Behind a call that blocks, the backlog would fill the memory. So the excess is lost."""
        must_drop = self.backlog >= MAX_BACKLOG and self.is_blocked_for(PATIENCE_SECONDS)
        if must_drop and not self._is_dropping:
            _print(f"One of the project's {self._work} is blocked. Later calls are being dropped.")
        self._is_dropping = must_drop
        if not must_drop:
            self.submit(self._call, callback, time.monotonic())

    @property
    def is_behind(self) -> bool:
        """Whether it needs time to catch up, and is not blocked so that it can."""
        if not self.backlog or self.is_blocked_for(PATIENCE_SECONDS):
            return False
        return self.backlog >= MAX_BACKLOG or self._lag > PATIENCE_SECONDS

    def caught_up(self) -> Future[None]:
        return self.submit(lambda: None)

    def _call(self, callback: Callable[[], object], asked_at: float) -> None:
        self._lag = time.monotonic() - asked_at
        try:
            callback()
        except BaseException:
            # This is not logged, because logging may be what failed.
            _print(f"One of the project's {self._work} failed:\n{traceback.format_exc()}")
        if not self.backlog:
            close_old_connections()


log_thread = CallbackThread("log handlers")
signal_thread = CallbackThread("signal receivers")


@contextmanager
def running() -> Iterator[None]:
    """Run the two threads, for as long as this process is a supervisor or a node."""
    log_thread.start("moul-logs")
    signal_thread.start("moul-signals")
    for name in LOGGERS:
        logging.getLogger(name).addFilter(_divert)
    try:
        yield
    finally:
        for name in LOGGERS:
            logging.getLogger(name).removeFilter(_divert)
        protect_this_thread(False)
        signal_thread.stop()
        log_thread.stop()


def are_behind() -> bool:
    """While this is so a node claims nothing, so that slow receivers still hear of every job."""
    return signal_thread.is_behind or log_thread.is_behind


def are_blocked_for(seconds: float) -> bool:
    return signal_thread.is_blocked_for(seconds) or log_thread.is_blocked_for(seconds)


def flush(seconds: float) -> None:
    """Wait this long, at most, for each of the threads. Receivers may log, so they go first."""
    for thread in signal_thread, log_thread:
        wait([thread.caught_up()], seconds)


def _divert(record: logging.LogRecord) -> bool:
    if not is_this_thread_protected():
        return True
    handle = logging.getLogger(record.name).handle
    log_thread.call_soon(partial(copy_context().run, handle, record))
    return False


def _print(text: str) -> None:
    with suppress(Exception):
        print(text, file=sys.stderr, flush=True)

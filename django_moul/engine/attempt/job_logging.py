"""Marking the log records that are made during a job, and showing or keeping them.

Outside a job `logging` does as it did, and inside one the project's handlers get the same records.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from functools import partial

from django.core.exceptions import SynchronousOnlyOperation

from django_moul import patches
from django_moul.core import callbacks
from django_moul.core.threads import is_this_thread_protected
from django_moul.engine.attempt.attempt import Attempt
from django_moul.jobs.context import CURRENT
from django_moul.patches import Method

# Shows handlers' records from INFO up, or from its own level if that is higher.
_console: logging.Handler | None = None


def marking() -> AbstractContextManager[None]:
    """Mark the records of the jobs that run within this block, and keep those that ask for it."""
    return patches.loggers(_enabled_for_jobs_too, _handling_jobs_records)


@contextmanager
def in_worker(console: logging.Handler) -> Iterator[None]:
    """As `marking`, for a process that has a console and an event loop of ours."""
    global _console
    _console = console
    try:
        with marking(), patches.log_handlers(_off_the_loop_if_need_be):
            yield
    finally:
        _console = None


def _enabled_for_jobs_too(is_enabled_for_project: Method) -> Method:
    def is_enabled_for(self: logging.Logger, level: int) -> bool:
        if is_enabled_for_project(self, level):
            return True
        attempt = CURRENT.get(None)
        if not isinstance(attempt, Attempt):
            return False
        is_wanted = level >= min(attempt.log_level, _console_level())
        return is_wanted and not _is_silenced(self, level)

    return is_enabled_for


def _handling_jobs_records(handle_for_project: Method) -> Method:
    def handle(self: logging.Logger, record: logging.LogRecord) -> None:
        attempt = CURRENT.get(None)
        if isinstance(attempt, Attempt) and not self.disabled:
            _handle(attempt, self, record)
        else:
            handle_for_project(self, record)

    return handle


def _handle(attempt: Attempt, logger: logging.Logger, record: logging.LogRecord) -> None:
    vars(record).setdefault("job_id", attempt.id)
    vars(record).setdefault("worker", attempt.worker)
    # The logger's filters come first, since they may take secrets out.
    kept = logger.filter(record)
    if not kept:
        return
    if isinstance(kept, logging.LogRecord):
        record = kept
    if not _is_ours(logger):
        if record.levelno >= attempt.log_level:
            attempt.keep_record(record)
        if _console and record.levelno >= _console_level():
            _console.handle(record)
    if record.levelno >= logger.getEffectiveLevel() and record.levelno > logger.manager.disable:
        logger.callHandlers(record)


def _off_the_loop_if_need_be(handle_here: Method) -> Method:
    """On a node's event loop the ORM raises, and its error would replace the handler's own."""

    def handle(self: logging.Handler, record: logging.LogRecord) -> object:
        try:
            return handle_here(self, record)
        except SynchronousOnlyOperation:
            if not is_this_thread_protected():
                raise
        callbacks.log_thread.call_soon(partial(copy_context().run, handle_here, self, record))
        return True

    return handle


def _console_level() -> float:
    return max(logging.INFO, _console.level) if _console else math.inf


def _is_ours(logger: logging.Logger) -> bool:
    """Our records reach the console in the usual way, and a failure is stored with its job."""
    return logger.name.partition(".")[0] == "django_moul"


def _is_silenced(logger: logging.Logger, level: int) -> bool:
    """Whether the project chose to drop such records. The root's level is no such choice."""
    if logger.disabled or level <= logger.manager.disable or _is_ours(logger):
        return True
    while logger.parent:
        if logger.level:
            return True
        logger = logger.parent
    return False

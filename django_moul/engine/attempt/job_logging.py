"""A job's log records: marking them, showing them, keeping them, and the one about its failure.

Outside a job `logging` does as it did, and inside one the project's handlers get the same records.
"""

import logging
import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, cast

from django.core.exceptions import SynchronousOnlyOperation

from django_moul import patches
from django_moul.compat import TASK_LOGGERS
from django_moul.core import callbacks
from django_moul.core.failures import Failure, storable, truncate_and_escape
from django_moul.core.logs import MAX_LINES
from django_moul.core.outcomes import Ending, Line
from django_moul.core.threads import is_this_thread_protected
from django_moul.exceptions import Discard
from django_moul.jobs.context import CURRENT
from django_moul.masking import Masker
from django_moul.patches import Method

if TYPE_CHECKING:
    from django_moul.engine.attempt.attempt import Attempt

jobs_logger = logging.getLogger("django_moul.jobs")

MAX_LINE_CHARACTERS = 4000

_formatter = logging.Formatter()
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
        attempt = cast("Attempt | None", CURRENT.get(None))
        if attempt is None:
            return False
        is_wanted = level >= min(_stored_level(attempt), _console_level())
        return is_wanted and not _is_silenced(self, level)

    return is_enabled_for


def _handling_jobs_records(handle_for_project: Method) -> Method:
    def handle(self: logging.Logger, record: logging.LogRecord) -> None:
        attempt = cast("Attempt | None", CURRENT.get(None))
        if attempt and not self.disabled:
            _handle(attempt, self, record)
        else:
            handle_for_project(self, record)

    return handle


def _handle(attempt: "Attempt", logger: logging.Logger, record: logging.LogRecord) -> None:
    vars(record).setdefault("job_id", attempt.id)
    vars(record).setdefault("worker", attempt.worker)
    # The logger's filters come first, since they may take secrets out.
    kept = logger.filter(record)
    if not kept:
        return
    if isinstance(kept, logging.LogRecord):
        record = kept
    if not _is_about_jobs(logger):
        if record.levelno >= _stored_level(attempt):
            # setdefault is atomic, and several of the handler's threads may be logging.
            buffer = attempt.log or vars(attempt).setdefault("log", LogBuffer())
            buffer.add(record, attempt.masker)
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


def _stored_level(attempt: "Attempt") -> float:
    """The level from which the handler's log records are stored."""
    level = attempt.handler.option("log") if attempt.handler else None
    return math.inf if level is None else level


def _console_level() -> float:
    return max(logging.INFO, _console.level) if _console else math.inf


def _is_about_jobs(logger: logging.Logger) -> bool:
    """Such records are not the handler's. Ours reach the console in the usual way, and Django's
    lines about each task would only repeat them."""
    return logger.name.partition(".")[0] == "django_moul" or logger.name in TASK_LOGGERS


def _is_silenced(logger: logging.Logger, level: int) -> bool:
    """Whether the project chose to drop such records. The root's level is no such choice."""
    if logger.disabled or level <= logger.manager.disable or _is_about_jobs(logger):
        return True
    while logger.parent:
        if logger.level:
            return True
        logger = logger.parent
    return False


class LogBuffer:
    """The log lines of one attempt, on their way to the database.

    The handler's threads add lines, and the dispatcher's thread stores them, on its own connection.
    So they show while the job runs, and the handler's rollback does not take them away.
    """

    def __init__(self) -> None:
        self._lines: deque[Line] = deque(maxlen=MAX_LINES)
        self._count = 0
        self._lock = threading.Lock()

    def add(self, record: logging.LogRecord, masker: Masker) -> None:
        level = truncate_and_escape(record.levelname, 100)[:20]
        logger = truncate_and_escape(record.name, 500)[:190]
        message = storable(_text_of(record), MAX_LINE_CHARACTERS, masker)
        with self._lock:
            self._count += 1
            self._lines.append(Line(self._count, record.created, level, logger, message))

    def unsaved(self) -> list[Line]:
        with self._lock:
            return list(self._lines)

    def take(self) -> list[Line]:
        with self._lock:
            lines = list(self._lines)
            self._lines.clear()
        return lines


def _text_of(record: logging.LogRecord) -> str:
    try:
        text = record.getMessage()
        if record.exc_info:
            text += "\n" + _formatter.formatException(record.exc_info)
    except Exception as error:  # A mistake in a logging call never raises in its caller.
        where = f"{record.filename}:{record.lineno}"
        return f"<the message logged at {where} could not be formatted: {type(error).__name__}>"
    return text


def log_failure(attempt: "Attempt", ending: Ending, failure: Failure) -> None:
    level, error = logging.ERROR, attempt.error
    if ending is Ending.UNFIT or isinstance(error, Discard):
        level, error = logging.WARNING, None
        verb = "put back" if ending is Ending.UNFIT else "discarded"
        what = f"was {verb}: {attempt.masker.text(failure.message)}"
    elif ending is Ending.COMPLETED:
        what = "could not store its result"
    else:
        what = f"failed on attempt {attempt.attempt} of {attempt.max_attempts}"
    if not jobs_logger.isEnabledFor(level):
        return
    args = (attempt.worker, attempt.id, what)
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    extra = {"job_id": attempt.id, "worker": attempt.worker}
    record = jobs_logger.makeRecord(
        jobs_logger.name, level, __file__, 0, "%s %s %s", args, exc_info, extra=extra
    )
    if error is not None:
        # A formatter prints this text, and so does not format the exception with its secrets.
        trace = failure.traceback if error.__traceback__ else failure.line
        record.exc_text = attempt.masker.text(trace.rstrip())
    jobs_logger.handle(record)

"""The running worker's log on the console, beside whatever the project's LOGGING does."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from django_moul.core.failures import MAX_MESSAGE, MAX_TRACEBACK, Failure, truncate_and_escape
from django_moul.engine.attempt import job_logging
from django_moul.engine.throttle import Throttle
from django_moul.jobs.context import CURRENT
from django_moul.management.terminal import printable
from django_moul.masking import Masker

logger = logging.getLogger("django_moul")

WINDOW_SECONDS = 60  # For this long a failure counts as a repeat.
MAX_CAUSES = 20  # Shown in full in one window; after that a worker's failures all count as one.


@contextmanager
def logging_to(stream: Any, level: int) -> Iterator[None]:
    console, chosen = Console(stream), logger.level
    logger.setLevel(chosen or min(level, logger.getEffectiveLevel()))
    console.setLevel(level)
    logger.addHandler(console)
    # Python prints a warning that has no handler. If it is a job's, we have shown it already.
    last_resort = logging.lastResort or logging.NullHandler()
    last_resort.addFilter(_is_outside_job)
    try:
        with job_logging.in_worker(console):
            yield
    finally:
        last_resort.removeFilter(_is_outside_job)
        logger.removeHandler(console)
        logger.setLevel(chosen)
        console.close()


def _is_outside_job(record: logging.LogRecord) -> bool:
    return CURRENT.get(None) is None


def _masker() -> Masker:
    job = CURRENT.get(None)
    return job.masker if job else Masker()


class Console(logging.StreamHandler):  # type: ignore[type-arg]
    """Shows a failure once a minute, and counts its repeats."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self.setFormatter(Formatter())
        self._throttles: dict[tuple[str, str], Throttle] = {}  # By worker and cause.
        self._latest: dict[tuple[str, str], str] = {}
        self._forget_at = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if not _project_prints(record, self) and not self._is_repeat(record):
                super().emit(record)
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        self._forget()
        super().close()

    def _is_repeat(self, record: logging.LogRecord) -> bool:
        if time.monotonic() > self._forget_at:
            self._forget()
        if record.levelno < logging.WARNING or hasattr(record, "never_merge"):
            return False
        worker = getattr(record, "worker", "")
        if error := record.exc_info and record.exc_info[1]:
            failure = Failure.of(error, "", _masker())
            line = f"{worker} {_masker().error_line(failure.line)}".lstrip()
        else:
            line = _masker().text(record.getMessage())
            failure = Failure("", line)
        key = (worker, failure.cause)
        if key not in self._throttles and len(self._throttles) >= MAX_CAUSES:
            key = (worker, "")
        self._latest[key] = line
        if key not in self._throttles:
            self._throttles[key] = Throttle(1, WINDOW_SECONDS, partial(self._report, key))
        return not self._throttles[key].take()

    def _report(self, key: tuple[str, str], count: int) -> None:
        message = f"{count:,} times within a minute, the latest: {self._latest[key]}"
        super().emit(logging.makeLogRecord({"msg": message, "levelname": "REPEAT"}))

    def _forget(self) -> None:
        for throttle in self._throttles.values():
            throttle.flush()
        self._throttles.clear()
        self._latest.clear()
        self._forget_at = time.monotonic() + WINDOW_SECONDS


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = truncate_and_escape(_masker().text(record.getMessage()), MAX_MESSAGE)
        job = CURRENT.get(None)
        if job and record.name and not record.name.startswith("django_moul"):
            message = f"{job.worker} {job.id}: {message}"
        message = printable(message)
        lines = [f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname:7} {message}"]
        if record.exc_info:  # Indented, so that no exception's text passes for a line of ours.
            trace = record.exc_text or self.formatException(record.exc_info)
            trace = truncate_and_escape(_masker().text(trace), MAX_TRACEBACK)
            lines += [f"    {printable(line)}" for line in trace.split("\n")]
        return "\n".join(lines)


def _project_prints(record: logging.LogRecord, ours: Console) -> bool:
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    source: logging.Logger | None = logging.getLogger(record.name)
    while source:
        for handler in source.handlers:
            is_theirs = handler is not ours and getattr(handler, "stream", ...) in consoles
            if is_theirs and record.levelno >= handler.level and handler.filter(record):
                return True
        source = source.parent if source.propagate else None
    return False

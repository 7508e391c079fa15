"""Stopping a running task: at its soft or hard time limit, or when its job is told to stop.

As in Celery's own pool, a signal raises an exception in the task, even while it sleeps. Only the
main thread gets signals, which is where a node with one slot runs its jobs. On any other thread a
task that must stop ends with its process, as every handler does.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded
from celery.result import denied_join_result
from django.core.exceptions import ImproperlyConfigured

from django_moul import current_job

CHECK_SECONDS = 0.05
HAS_SIGNALS = hasattr(signal, "pthread_kill")


class _Stop(BaseException):
    """Neither a task's `except Exception` nor Celery's tracer catches this."""


@dataclass
class _Watch:
    job: Any
    soft: float  # This and the next are by time.monotonic().
    hard: float
    has_stopped: bool = False

    def due(self) -> type[BaseException] | None:
        now = time.monotonic()
        if self.has_stopped:
            return None
        if self.job.cancelled or now >= self.hard:
            return _Stop
        return SoftTimeLimitExceeded if now >= self.soft else None


_watches: list[_Watch] = []  # That of the task on the main thread, while there is one.


@contextmanager
def enforced(soft: float | None, hard: float | None) -> Iterator[None]:
    if not HAS_SIGNALS or threading.current_thread() is not threading.main_thread():
        if soft:
            raise ImproperlyConfigured("soft_time_limit needs --concurrency 1, and not Windows.")
        yield
        return
    _start_watching(os.getpid())
    now = time.monotonic()
    try:
        _watches[:] = [_Watch(current_job(), now + (soft or math.inf), now + (hard or math.inf))]
        with denied_join_result():
            yield
    except _Stop:
        raise TimeoutError("The task was stopped.") from None
    finally:
        _watches.clear()


@cache
def _start_watching(process: int) -> None:
    """Once in each process, since a fork has none of its parent's threads."""
    signal.signal(signal.SIGUSR1, _raise_if_due)
    threading.Thread(target=_watch, name="moul-time-limits", daemon=True).start()


def _watch() -> None:
    while True:
        time.sleep(CHECK_SECONDS)
        if any(watch.due() for watch in _watches.copy()):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)


def _raise_if_due(*_: object) -> None:
    """The task that the signal was meant for may have ended, so this looks again."""
    for watch in _watches:
        if error := watch.due():
            watch.soft = math.inf
            watch.has_stopped = error is _Stop
            raise error

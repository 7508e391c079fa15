"""The engine's own threads, each of which makes its calls one after another."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from django.db import Error, connections, reset_queries

from django_moul import runtime
from django_moul.db import Database, dedicated

T = TypeVar("T")

logger = logging.getLogger("django_moul")

CLOSE_SECONDS = 0.2  # A thread that takes longer is waiting for the database, and is left to it.

_this_thread = threading.local()


def protect_this_thread(is_protected: bool = True) -> None:
    """Keep the project's log handlers off this thread. `callbacks.py` runs them on another."""
    _this_thread.is_protected = is_protected


def is_this_thread_protected() -> bool:
    return getattr(_this_thread, "is_protected", False)


class SerialExecutor:
    """Like a ThreadPoolExecutor with one thread, but Python can exit while a call is blocked."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Any] = SimpleQueue()
        self._busy_since = float("inf")
        self.is_running = False

    def start(self, name: str) -> Self:
        threading.Thread(target=self.serve, name=name, daemon=True).start()
        self.is_running = True
        return self

    def serve(self) -> None:
        """Make the calls on this thread, until `stop`."""
        for future, function, args in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                self._busy_since = time.monotonic()
                try:
                    future.set_result(function(*args))
                except StopIteration as error:  # An asyncio future would refuse it, and never end.
                    future.set_exception(RuntimeError(f"The call raised {error!r}."))
                except BaseException as error:
                    future.set_exception(error)
                self._busy_since = float("inf")
            del future, function, args  # Or they would be kept alive until the next call.

    def stop(self) -> None:
        self.is_running = False
        self._calls.put(None)

    def submit(self, function: Callable[..., T], /, *args: Any) -> Future[T]:
        future = Future[T]()
        self._calls.put((future, function, args))
        return future

    @property
    def backlog(self) -> int:
        return self._calls.qsize()

    def is_blocked_for(self, seconds: float) -> bool:
        return time.monotonic() - self._busy_since > seconds


class DatabaseThread:
    def __init__(self, name: str) -> None:
        self._thread = SerialExecutor().start(name)
        self._thread.submit(protect_this_thread)
        self._db: Database | None = None

    async def call(self, function: Callable[[Database], T]) -> T:
        """An error is logged and raised, and the next call starts on a new connection.

        Cancelling the caller does not wait for the call, so a stop never waits for the database.
        """
        return await asyncio.wrap_future(self._thread.submit(self._call, function))

    async def close(self) -> None:
        closed = asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.stop()
        await runtime.with_timeout_opt(CLOSE_SECONDS, lambda: closed)

    def _call(self, function: Callable[[Database], T]) -> T:
        try:
            self._db = self._db or dedicated()
            reset_queries()
            return function(self._db)
        except BaseException as error:
            log_failure(error)
            self._disconnect()
            # Raised as it is, the SystemExit of one of the project's functions would end the loop.
            raise RuntimeError("The call failed, and its error has been logged.") from error

    def _disconnect(self) -> None:
        self._db = None
        with suppress(Error):
            connections.close_all()


def log_failure(error: BaseException) -> None:
    if isinstance(error, Error):
        logger.warning("Database error, will retry: %s", " ".join(str(error).split()))
    else:
        logger.error("Unexpected error, will retry.", exc_info=error)

"""The threads on which handlers use the ORM, and what is cleared from them when a job ends.

A sync job has its slot's thread. An async job borrows a thread at its first `sync_to_async` call,
as the async ORM makes, and keeps it to its end, so that its tenant or transaction stays its own.
There are as many of these threads as jobs need. It is their connections that are limited.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.db.transaction import TransactionManagementError

from django_moul.core.outcomes import Ending, Outcome
from django_moul.core.threads import SerialExecutor
from django_moul.engine.attempt.attempt import Attempt
from django_moul.engine.attempt.subprocesses import ending_forks
from django_moul.engine.connections.caches import CacheLender
from django_moul.engine.connections.threads import NodeConnections, ThreadConnections
from django_moul.flows.running_job import RunningJob
from django_moul.jobs.context import CURRENT
from django_moul.runtime import protect_from_cancel

T = TypeVar("T")

MAX_FREE_THREADS = 100


class OrmThreadPool:
    """Threads share these collections without a lock, using only operations that are atomic."""

    def __init__(self) -> None:
        self._connections = NodeConnections()
        self._caches = CacheLender()
        self._local = threading.local()
        self._by_thread: dict[int, ThreadConnections] = {}
        self._free: list[_OrmThread] = []
        self._borrowed: dict[RunningJob, _OrmThread] = {}
        self._unfinished: dict[RunningJob, set[Future[Any]]] = {}
        self.sensitive = _Executor(self._on_own_thread)  # For `sync_to_async`.
        self.default = _Executor(self._on_any_thread)  # For `asyncio.to_thread` and its like.

    def prepare_thread(self) -> None:
        """A thread calls this before it runs handlers."""
        if not hasattr(self._local, "connections"):
            self._local.connections = self._connections.serve_this_thread()
            self._by_thread[threading.get_ident()] = self._local.connections

    def left_open_check(self, attempt: Attempt) -> "LeftOpenCheck":
        return LeftOpenCheck(self, attempt)

    # It needs a thread only when it finds something.
    left_open_check.async_safe = True  # type: ignore[attr-defined]

    def in_transaction(self, attempt: Attempt) -> set[str]:
        """The aliases on which a running job seems to have one open. Any thread may ask."""
        borrowed = self._borrowed.get(attempt)
        # A new thread has no `connections` until it has started.
        used = [self._by_thread.get(attempt.thread), getattr(borrowed, "connections", None)]
        return {alias for each in used if each for alias in each.in_transaction()}

    def roll_back(self, attempt: Attempt, aliases: set[str]) -> None:
        """On the job's own thread, undo what it has left uncommitted, and raise if there is any."""
        thread = self._borrowed[attempt] if attempt.is_async else self._local
        if rolled_back := thread.connections.roll_back(aliases):
            raise _left_open(rolled_back)

    def finish(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """Clear up after a sync job, on its thread, and return its final outcome."""
        rolled_back = self._local.connections.end_job()
        if attempt in self._unfinished:
            own_thread = self._recall(attempt)
            wait(self._unfinished.pop(attempt).copy())
            rolled_back = rolled_back or own_thread.result()
        self._caches.take_back(attempt)
        if rolled_back and _has_succeeded(outcome):
            return self._then_clean_up(partial(_fail, attempt, rolled_back))
        return outcome

    async def afinish(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """As `finish`, for an async job. It has not ended until what it started on threads has."""
        if attempt in self._unfinished:
            outcome = await protect_from_cancel(partial(self._await_threads, attempt, outcome))
        self._caches.take_back(attempt)
        return outcome

    async def _await_threads(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        rolled_back = await asyncio.wrap_future(self._recall(attempt))
        calls = map(asyncio.wrap_future, self._unfinished.pop(attempt).copy())
        await asyncio.gather(*calls, return_exceptions=True)
        if rolled_back and _has_succeeded(outcome):
            return await asyncio.to_thread(_fail, attempt, rolled_back)
        return outcome

    def _recall(self, job: RunningJob) -> Future[str | None]:
        """Cancel a job's calls that have not begun, and free its thread after those that have."""
        for call in self._unfinished[job].copy():
            call.cancel()
        thread = self._borrowed.pop(job, None)
        if thread is None:
            nothing_to_do = Future[str | None]()
            nothing_to_do.set_result(None)
            return nothing_to_do
        return thread.submit(partial(self._free_thread, thread))

    def _free_thread(self, thread: "_OrmThread") -> str | None:
        rolled_back = thread.connections.end_job()
        if len(self._free) < MAX_FREE_THREADS:
            self._free.append(thread)
        else:
            thread.stop()
        return rolled_back

    def _on_own_thread(self, call: Callable[[], T]) -> Future[T]:
        job = CURRENT.get(None)
        if job is None or job.has_ended:
            raise RuntimeError("sync_to_async was called from a task that has outlived its job.")
        if job not in self._borrowed:
            try:
                self._borrowed[job] = self._free.pop()
            except IndexError:
                self._borrowed[job] = _OrmThread(self._connections)
            self._unfinished.setdefault(job, set())
        return self._borrowed[job].submit(call)

    def _on_any_thread(self, call: Callable[[], T]) -> Future[T]:
        future = ThreadPoolExecutor.submit(self.default, self._then_clean_up, call)
        job = CURRENT.get(None)
        if job and not job.has_ended:
            futures = self._unfinished.setdefault(job, set())
            futures.add(future)
            future.add_done_callback(futures.discard)
        return future

    def _then_clean_up(self, call: Callable[[], T]) -> T:
        """The thread's next call may be another job's, so this one is treated as a whole job."""
        self.prepare_thread()
        try:
            value = call()
        finally:
            rolled_back = self._local.connections.end_job()
        if rolled_back:
            raise _left_open(rolled_back)
        return value


class LeftOpenCheck:
    """The innermost middleware, which fails a handler that leaves a transaction open.

    Every job's connections are checked when it ends. But by then the middleware has left, so it
    would take the job for a success, and the failure would be logged without the tenant.
    """

    def __init__(self, threads: OrmThreadPool, attempt: Attempt) -> None:
        self._threads = threads
        self._attempt = attempt
        self._opened_by_middleware = threads.in_transaction(attempt)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None and self._left_open():
            self._roll_back()

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: object, *_: object) -> None:
        if kind is None and self._left_open():
            await protect_from_cancel(sync_to_async(self._roll_back))

    def _left_open(self) -> set[str]:
        return self._threads.in_transaction(self._attempt) - self._opened_by_middleware

    def _roll_back(self) -> None:
        self._threads.roll_back(self._attempt, self._left_open())


class _OrmThread(SerialExecutor):
    """Makes one job's calls, in order."""

    def __init__(self, node: NodeConnections) -> None:
        super().__init__()
        self.submit(self._connect, node)
        self.start("moul-orm")

    def _connect(self, node: NodeConnections) -> None:
        self.connections = node.serve_this_thread(is_async=True)


class _Executor(ThreadPoolExecutor):
    """asyncio takes no other kind of executor for a loop's default."""

    def __init__(self, route: Callable[[Callable[[], Any]], Future[Any]]) -> None:
        super().__init__(thread_name_prefix="moul-io")
        self._route = route

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._route(partial(ending_forks, partial(fn, *args, **kwargs)))


def _has_succeeded(outcome: Outcome) -> bool:
    """Whether the job will go on as if its writes had been kept."""
    is_cut_short = outcome.ending in (Ending.INTERRUPTED, Ending.UNSTARTED)
    return outcome.ending is Ending.COMPLETED or not (outcome.failure or is_cut_short)


def _fail(attempt: Attempt, alias: str) -> Outcome:
    return attempt.report_late(attempt.failed(_left_open(alias)))


def _left_open(alias: str) -> Exception:
    return TransactionManagementError(
        f"The handler left a transaction open on the database {alias!r}, so it was rolled back. "
        "Commit before returning, or use `with transaction.atomic():`."
    )

"""Failing a handler that leaves a transaction open, while its middleware is still in force.

Every job's connections are checked when it ends. But by then the middleware has left, so it would
take the job for a success, and the failure would be logged without the tenant.
"""

from collections.abc import Callable

from asgiref.sync import sync_to_async

from django_moul import runtime
from django_moul.engine.attempt.attempt import Attempt
from django_moul.engine.node.orm_threads import OrmThreadPool


class LeftOpenCheck:
    """The innermost middleware. It needs a thread only when it finds something."""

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
            await runtime.protect_from_cancel(sync_to_async(self._roll_back))

    def _left_open(self) -> set[str]:
        return self._threads.in_transaction(self._attempt) - self._opened_by_middleware

    def _roll_back(self) -> None:
        self._threads.roll_back(self._attempt, self._left_open())


def middleware(threads: OrmThreadPool) -> Callable[[Attempt], LeftOpenCheck]:
    def layer(attempt: Attempt) -> LeftOpenCheck:
        return LeftOpenCheck(threads, attempt)

    layer.async_safe = True  # type: ignore[attr-defined]
    return layer

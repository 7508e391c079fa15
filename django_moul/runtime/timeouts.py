"""Deadlines that never discard a result."""

import asyncio
from typing import TypeVar, overload

from .cancellation import Fn
from .task import Task, outcome, outlast

__all__ = ["with_timeout", "with_timeout_opt"]

T = TypeVar("T")
D = TypeVar("D")


class _Expired:
    """Stands in for the result of a function that ran out of time."""


async def with_timeout(
    seconds: float, f: Fn[T], *, error: Exception | None = None, grace: float = 0
) -> T:
    """Like `with_timeout_opt`, but running out of time raises `error` or `TimeoutError`."""
    result = await with_timeout_opt(seconds, f, default=_Expired(), grace=grace)
    if isinstance(result, _Expired):
        raise TimeoutError(f"Timed out after {seconds:g} seconds.") if error is None else error
    return result


@overload
async def with_timeout_opt(seconds: float, f: Fn[T], *, grace: float = 0) -> T | None: ...
@overload
async def with_timeout_opt(seconds: float, f: Fn[T], *, default: D, grace: float = 0) -> T | D: ...
async def with_timeout_opt(
    seconds: float, f: Fn[object], *, default: object = None, grace: float = 0
) -> object:
    """Cancel `f` after `seconds`, wait for it to end, and return `default`.

    If `f` returns or raises, however late, that is the outcome. `grace` is as for `Task.cancel`.
    """
    expired = False

    def expire() -> None:
        nonlocal expired
        expired = True
        task.cancel(grace=grace)

    timer = asyncio.get_running_loop().call_later(seconds, expire)
    task = Task(f)
    interruption = await outlast(task, relay=True, timed=True)
    timer.cancel()
    if expired and task.cancelled and not interruption:
        return default
    return outcome(task, interruption)

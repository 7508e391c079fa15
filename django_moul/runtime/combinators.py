"""Running functions for all their results, for the first, or until a deadline."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import TypeVar, overload

from .cancellation import Fn
from .clock import pause
from .errors import WaitedTaskAlreadyCancelled, chain, reraise
from .group import TaskGroup, with_task_group
from .synchronisation import Semaphore
from .task import Task, outcome, outlast

__all__ = ["all", "any", "with_timeout", "with_timeout_opt"]

T = TypeVar("T")


D = TypeVar("D")


async def all(tasks: Iterable[Fn[T]], *, max_concurrent: int | None = None) -> list[T]:
    """Return every function's result, in input order. One failure cancels the rest."""
    spawned: list[Task[T]] = []

    async def body(group: TaskGroup) -> None:
        spawned.extend(await _spawn_each(group, tasks, max_concurrent))

    await with_task_group(body)
    return [await task.wait() for task in spawned]


async def any(
    tasks: Iterable[Fn[T]], *, max_concurrent: int | None = None, allow_failure: bool = False
) -> T:
    """Return the first result, and cancel the rest.

    A failure before that is raised at once, or with `allow_failure` only if nothing succeeds.
    """
    results: list[T] = []
    errors: list[BaseException] = []

    async def compete(group: TaskGroup, f: Fn[T]) -> None:
        try:
            results.append(await f())
        except Exception as error:
            if not allow_failure:
                raise
            errors.append(error)
        else:
            await group.return_immediately()

    async def body(group: TaskGroup) -> None:
        if not await _spawn_each(
            group, (partial(compete, group, f) for f in tasks), max_concurrent
        ):
            raise ValueError("any() needs at least one task.")

    await with_task_group(body)
    if results:
        return results[0]
    if errors:
        reraise(chain(errors))
    raise WaitedTaskAlreadyCancelled("Every task was cancelled before it had a result.")


async def _spawn_each(group: TaskGroup, tasks: Iterable[Fn[T]], limit: int | None) -> list[Task[T]]:
    if limit is None:
        return [group.spawn(f) for f in tasks]
    if limit < 1:
        raise ValueError(f"max_concurrent must be at least 1, but is {limit}.")
    slots = Semaphore(limit)

    async def in_slot(f: Fn[T]) -> T:
        try:
            return await f()
        finally:
            slots.release()

    spawned = []
    for f in tasks:
        if not slots.try_acquire():
            await slots.acquire()
            await pause()  # If a failure freed the slot, the group now cancels this loop.
        spawned.append(group.spawn(partial(in_slot, f)))
    return spawned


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

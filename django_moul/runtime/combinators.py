"""Running a batch of functions for all their results, or for the first."""

from collections.abc import Iterable
from functools import partial
from typing import TypeVar

from .cancellation import Fn
from .clock import pause
from .errors import WaitedTaskAlreadyCancelled, chain, reraise
from .group import TaskGroup, with_task_group
from .locks import Semaphore
from .task import Task

__all__ = ["all", "any"]

T = TypeVar("T")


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

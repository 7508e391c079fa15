"""Running functions: for every result, for the first, until a deadline, or from sync code."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import TypeVar, overload

from . import waiting
from .cancellation import Fn
from .clock import pause
from .errors import WaitedTaskAlreadyCancelled, chain, reraise
from .group import TaskGroup, with_task_group
from .synchronisation import Semaphore
from .task import Task, outcome, outlast

T = TypeVar("T")
D = TypeVar("D")

_external_loop: asyncio.AbstractEventLoop | None = None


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


def set_external_event_loop(loop: asyncio.AbstractEventLoop | None) -> None:
    """Have `run` use `loop`, and leave it open. None goes back to a new loop for each call."""
    global _external_loop
    _external_loop = loop


def run(main: Fn[T]) -> T:
    """Run `main` as a task, blocking this thread until it ends."""
    if _inside_event_loop():
        raise RuntimeError("run() would block the running event loop. Await the function.")
    if waiting.has_deadlock_handler():
        main = partial(any, [main, waiting.watch_for_deadlock])
    loop = _external_loop
    if loop is None:
        task = asyncio.run(_host(main))
    elif loop.is_running():
        future = asyncio.run_coroutine_threadsafe(_host(main), loop)
        try:
            task = future.result()
        finally:
            future.cancel()  # In case Ctrl-C ended the wait.
    else:
        # A Runner turns Ctrl-C into a cancellation. Closing it would close the loop.
        task = asyncio.Runner(loop_factory=lambda: loop).run(_host(main))
    return outcome(task, None)


async def _host(main: Fn[T]) -> Task[T]:
    """Return the ended task, not its outcome: a SystemExit raised here would stop the loop."""
    task = Task(main)
    interruption = await outlast(task, relay=True)
    if interruption and task.cancelled:
        raise interruption.error
    return task


def _inside_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True

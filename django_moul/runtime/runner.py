"""Entering the runtime from synchronous code."""

import asyncio
from functools import partial
from typing import TypeVar

from . import combinators, waiting
from .cancellation import Fn
from .task import Task, outcome, outlast

__all__ = ["run", "set_external_event_loop"]

T = TypeVar("T")

_external_loop: asyncio.AbstractEventLoop | None = None


def set_external_event_loop(loop: asyncio.AbstractEventLoop | None) -> None:
    """Have `run` use `loop`, and leave it open. None goes back to a new loop for each call."""
    global _external_loop
    _external_loop = loop


def run(main: Fn[T]) -> T:
    """Run `main` as a task, blocking this thread until it ends."""
    if _inside_event_loop():
        raise RuntimeError("run() would block the running event loop. Await the function.")
    if waiting.has_deadlock_handler():
        main = partial(combinators.any, [main, waiting.watch_for_deadlock])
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

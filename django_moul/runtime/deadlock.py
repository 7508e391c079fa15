"""Noticing that every task is waiting for another."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

from .cancellation import current_task, states
from .waiting import parked

__all__ = ["SourceLoc", "is_watched", "note_spawn", "set_deadlock_handler", "watch"]

_CHECK_INTERVAL = 0.1


class SourceLoc(NamedTuple):
    """The place where a task was spawned."""

    filename: str
    lineno: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}"


_handler: Callable[[list[SourceLoc]], None] | None = None
_sites: WeakKeyDictionary[asyncio.Task[Any], SourceLoc] = WeakKeyDictionary()


def set_deadlock_handler(f: Callable[[list[SourceLoc]], None] | None) -> None:
    """Have later calls of `run` pass `f` the spawn sites of deadlocked tasks. None undoes it."""
    global _handler
    _handler = f


def is_watched() -> bool:
    return _handler is not None


def note_spawn(task: asyncio.Task[Any]) -> None:
    if _handler is None:
        return
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") in (__package__, "asyncio"):
        frame = frame.f_back
    if frame:
        _sites[task] = SourceLoc(frame.f_code.co_filename, frame.f_lineno)


async def watch() -> NoReturn:
    """Report each standstill once, when two checks in a row have found it."""
    previous = reported = None
    while True:
        await asyncio.sleep(_CHECK_INTERVAL)
        tasks = asyncio.all_tasks() - {current_task()}
        waits = {parked[task] for task in tasks} if all(map(_is_stuck, tasks)) else None
        if _handler and waits and waits == previous and waits != reported:
            reported = waits
            _handler(sorted({_sites[task] for task in tasks if task in _sites}))
        previous = waits


def _is_stuck(task: asyncio.Task[Any]) -> bool:
    if task in states and states[task].next_delivery:
        return False
    return task in parked and not parked[task].done()

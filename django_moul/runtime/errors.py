"""The runtime's errors, and how several failures become one."""

from asyncio import CancelledError
from typing import NoReturn


class BreakFromSpawnLoop(Exception):
    """Raise this in the body of `spawn_loop` to end the loop normally."""


class QueueAlreadyClosed(Exception):
    """The queue takes no more items, or has no more to give."""


class TimerCancelled(Exception):
    """The timer will never expire."""


class WaitedTaskAlreadyCancelled(Exception):
    """The awaited task was cancelled. This says nothing about the task that waited."""


def chain(errors: list[BaseException]) -> BaseException:
    """Return the last distinct error, with the earlier ones reachable through `__context__`."""
    seen: set[int] = set()
    last = None
    for error in errors:
        if id(error) in seen:
            continue
        tail = error
        seen.add(id(tail))
        while (older := tail.__context__) is not None and id(older) not in seen:
            if isinstance(older, CancelledError) and older.__context__ is None:
                break
            tail = older
            seen.add(id(tail))
        if last is not None:
            tail.__context__ = last
        last = error
    assert last is not None
    return last


def reraise(error: BaseException) -> NoReturn:
    """Raise `error` with its `__context__`, which `raise` overwrites inside an `except` block."""
    context = error.__context__
    try:
        raise error
    finally:
        if context is not None:
            error.__context__ = context

"""Parking tasks and waking them, and noticing when every task is parked.

Every primitive that blocks is built on this.
"""

import asyncio
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar
from weakref import WeakKeyDictionary

from .cancellation import Interruption, cancel_point, current_task, states

T = TypeVar("T")

# Tasks that no timer will wake, each with what it waits on.
parked: dict[asyncio.Task[Any], asyncio.Future[Any]] = {}

_CHECK_INTERVAL = 0.1


class WaitList(Generic[T]):
    """Waiting tasks, oldest first. One that is woken gets its value, even if then cancelled."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: OrderedDict[asyncio.Future[T], Callable[[], object] | None] = OrderedDict()

    async def wait(self, on_wake: Callable[[], object] | None = None, *, timed: bool = False) -> T:
        """Park until woken. `on_wake` runs inside the call that wakes this waiter."""
        task = current_task()
        future: asyncio.Future[T] = task.get_loop().create_future()
        self._waiters[future] = on_wake
        if not timed:
            parked[task] = future
        cancel_point()
        try:
            return await future
        except asyncio.CancelledError as error:
            if future.cancelled() or not future.done():
                raise
            Interruption(error).postpone()
        finally:
            self._waiters.pop(future, None)
            parked.pop(task, None)
        return future.result()

    def wake(self, value: T) -> bool:
        """Hand `value` to the oldest waiter, and say whether there was one."""
        while self._waiters:
            future, on_wake = self._waiters.popitem(last=False)
            if not future.done():
                future.set_result(value)
                if on_wake is not None:
                    on_wake()
                return True
        return False

    def wake_all(self, value: T) -> None:
        while self.wake(value):
            pass

    def fail_all(self, error: Exception) -> None:
        for future in self._waiters:
            if not future.done():
                future.set_exception(error)


class Latch:
    """Something that happens once, such as the end of a task."""

    __slots__ = ("_waiters", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: WaitList[None] | None = None  # Most tasks are never waited on.

    def set(self) -> None:
        self.is_set = True
        if self._waiters is not None:
            self._waiters.wake_all(None)

    async def wait(self, *, timed: bool = False) -> None:
        if not self.is_set:
            self._waiters = self._waiters or WaitList()
            await self._waiters.wait(timed=timed)

    async def outlast(
        self, relay: Callable[[float], None] | None = None, *, timed: bool = False
    ) -> Interruption | None:
        """Wait through any cancellation, and return the first for the caller to deal with.

        `relay` is told of each, with the grace to pass on. That is endless while this task is in
        a grace period, because the period's end arrives here as one more cancellation.
        """
        state = states.get(current_task())
        interruption = None
        while not self.is_set:
            try:
                await self.wait(timed=timed)
            except asyncio.CancelledError as error:
                interruption = interruption or Interruption(error)
                if relay is not None:
                    in_grace = state and state.deadline is not None and not state.sticky
                    relay(math.inf if in_grace else 0)
                if state:
                    state.mute()
        if state:
            state.unmute()
        return interruption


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


def has_deadlock_handler() -> bool:
    return _handler is not None


def note_spawn(task: asyncio.Task[Any]) -> None:
    if _handler is None:
        return
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") in (__package__, "asyncio"):
        frame = frame.f_back
    if frame:
        _sites[task] = SourceLoc(frame.f_code.co_filename, frame.f_lineno)


async def watch_for_deadlock() -> NoReturn:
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

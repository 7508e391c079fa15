"""Sticky cancellation, built from asyncio's one-shot kind by repeating it."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar, overload

T = TypeVar("T")
D = TypeVar("D")
Fn: TypeAlias = Callable[[], Awaitable[T]]

# Libraries yield to the loop as they clean up. Cancelled there, httpx leaks its connection.
_TURNS_BETWEEN_REPEATS = 16
# asyncio.TaskGroup waits again each time it is cancelled, so endless prompt repeats would spin.
_PROMPT_REPEATS = 16
_REPEAT_INTERVAL = 0.01

states: dict[asyncio.Task[Any], "Cancellation"] = {}


class Cancellation:
    """The cancellation state of one of our tasks, listed in `states` while the task runs."""

    __slots__ = ("_muted", "_task", "deadline", "next_delivery")

    def __init__(self) -> None:
        self._task: asyncio.Task[Any] | None = None
        self._muted = False
        self.next_delivery: asyncio.Handle | None = None
        # The loop time at which it turns sticky: None before any request, -inf once it has.
        self.deadline: float | None = None

    @property
    def sticky(self) -> bool:
        return self.deadline == -math.inf

    def start(self, task: asyncio.Task[Any]) -> None:
        """Bind to the running task. asyncio would skip all the code of one cancelled earlier."""
        self._task = task
        states[task] = self
        if self.deadline is not None:
            self._deliver(first=True)

    def end(self) -> None:
        if self._task is not None:
            del states[self._task]
            self._task = None
            self._unschedule()

    def request(self, grace: float) -> None:
        deadline = asyncio.get_running_loop().time() + grace if grace > 0 else -math.inf
        first = self.deadline is None
        if self.deadline is None or deadline < self.deadline:
            self.deadline = deadline
            self._deliver(first=first)

    def mute(self) -> None:
        """Stop repeating a sticky cancellation to a task that has to wait regardless."""
        if self.sticky:
            self._muted = True
            self._unschedule()

    def unmute(self) -> None:
        if self._muted:
            self._muted = False
            self._repeat()

    def renew(self) -> None:
        if self.sticky and not self._muted:
            self._insist()

    def _deliver(self, *, first: bool) -> None:
        if self._task is None or self.deadline is None:
            return
        if self.sticky:
            self._insist()
            return
        if first:
            self._task.cancel()
        if self.deadline < math.inf:
            self._unschedule()
            self.next_delivery = self._task.get_loop().call_at(self.deadline, self.request, 0)

    def _insist(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._unschedule()
            self._repeat()

    def _repeat(self, turn: int = 0) -> None:
        if self._task is None:
            return
        if turn and turn % _TURNS_BETWEEN_REPEATS == 0:
            self._task.cancel()
        loop = self._task.get_loop()
        if turn < _TURNS_BETWEEN_REPEATS * _PROMPT_REPEATS:
            self.next_delivery = loop.call_soon(self._repeat, turn + 1)
        else:
            self.next_delivery = loop.call_later(_REPEAT_INTERVAL, self._repeat, turn)

    def _unschedule(self) -> None:
        if self.next_delivery is not None:
            self.next_delivery.cancel()
            self.next_delivery = None


class Interruption:
    """A cancellation that the running task has caught, and must either raise or postpone."""

    def __init__(self, error: asyncio.CancelledError) -> None:
        self.error = error
        self._task = current_task()
        self._requests = self._task.cancelling()

    def postpone(self) -> None:
        """Deliver it again at the task's next suspension."""
        self._task.get_loop().call_soon(self._deliver)

    def _deliver(self) -> None:
        # An asyncio.timeout block that has ended since has withdrawn its request.
        if self._task.cancelling() >= self._requests > 0:
            self._task.uncancel()
            self._task.cancel(*self.error.args[:1])


def current_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    if task is None:
        raise RuntimeError("This must be called from inside a task.")
    return task


def cancel_point() -> None:
    """Have the coming suspension cancelled at once, if this task's cancellation is sticky."""
    if state := states.get(current_task()):
        state.renew()


def is_being_cancelled() -> bool:
    """Whether the running task has been cancelled. False inside `protect_from_cancel`."""
    task = current_task()
    state = states.get(task)
    return state.deadline is not None if state else task.cancelling() > 0


@overload
async def handle_cancellation(f: Fn[T]) -> T | None: ...
@overload
async def handle_cancellation(f: Fn[T], *, default: D) -> T | D: ...
async def handle_cancellation(f: Fn[object], *, default: object = None) -> object:
    """Return `f`'s result, or `default` if it is cancelled. The task stays cancelled."""
    try:
        return await f()
    except asyncio.CancelledError as error:
        state = states.get(current_task())
        if state is None or state.deadline is None:
            Interruption(error).postpone()
        return default

"""One running function, started now or when first wanted: its outcome, and how to cancel it."""

import asyncio
from collections.abc import Callable
from contextvars import Context, copy_context
from types import TracebackType
from typing import Any, Generic, TypeVar, overload

from .cancellation import Cancellation, Fn, Interruption, current_task
from .errors import WaitedTaskAlreadyCancelled, reraise
from .waiting import Latch, note_spawn

T = TypeVar("T")
D = TypeVar("D")


class Task(Generic[T]):
    """A handle on a spawned function. Get one from `TaskGroup.spawn`."""

    __slots__ = ("__weakref__", "_cancellation", "_ended", "_error", "_on_end", "_trace", "_value")

    _value: T
    _trace: TracebackType | None

    def __init__(
        self,
        f: Fn[T],
        on_end: Callable[["Task[Any]", BaseException | None], None] | None = None,
        name: str | None = None,
        context: Context | None = None,
    ) -> None:
        self._cancellation = Cancellation()
        self._ended = Latch()
        self._error: BaseException | None = None
        self._on_end = on_end
        # Not create_task: an eager task factory would run `f` before its group knows of it.
        task = asyncio.Task(self._run(f), name=name, context=context)
        task.add_done_callback(self._end)  # Foreign code may cancel it before `_run` can begin.
        note_spawn(task)

    @property
    def done(self) -> bool:
        """Whether the task has ended, in any way."""
        return self._ended.is_set

    @property
    def cancelled(self) -> bool:
        """Whether the task has ended by cancellation, with neither a value nor an error."""
        return self.done and self._error is None and not hasattr(self, "_value")

    async def wait(self) -> T:
        """Return the task's value or raise its error, once it has ended."""
        await self._ended.wait()
        return self._result()

    @overload
    def try_wait(self) -> T | None: ...
    @overload
    def try_wait(self, default: D) -> T | D: ...
    def try_wait(self, default: object = None) -> object:
        """Like `wait`, but return `default` if the task is still running."""
        return self._result() if self.done else default

    def cancel(self, *, grace: float = 0) -> None:
        """Cancel the task now, and at every suspension once `grace` seconds have passed.

        A later call can shorten the grace, but not extend it.
        """
        if not self.done:
            self._cancellation.request(grace)

    async def _run(self, f: Fn[T]) -> None:
        # A callback costs a turn of the loop, so from here on the task reports its own end.
        task = current_task()
        task.remove_done_callback(self._end)
        self._cancellation.start(task)
        try:
            self._value = await f()
        except asyncio.CancelledError:
            pass
        except BaseException as error:  # asyncio would let SystemExit stop the whole loop.
            self._error, self._trace = error, error.__traceback__
        self._end()

    def _end(self, _: object = None) -> None:
        self._cancellation.end()
        self._ended.set()
        if self._on_end is not None:
            self._on_end(self, self._error)

    def _result(self) -> T:
        if self._error is not None:
            reraise(self._error.with_traceback(self._trace))
        if self.cancelled:
            raise WaitedTaskAlreadyCancelled("The task was cancelled before it had a result.")
        return self._value


async def outlast(task: Task[Any], *, relay: bool, timed: bool = False) -> Interruption | None:
    """Wait for `task` to end. With `relay`, cancelling the caller cancels it too."""
    cancel = task._cancellation.request if relay else None
    return await task._ended.outlast(cancel, timed=timed)


def outcome(task: Task[T], interruption: Interruption | None) -> T:
    """End as `task` ended. Its value or error goes ahead of the caller's own cancellation."""
    if task.cancelled:
        raise interruption.error if interruption else asyncio.CancelledError()
    if interruption:
        interruption.postpone()
    return task._result()


async def protect_from_cancel(f: Fn[T]) -> T:
    """Run `f` to its end. A cancellation that arrives meanwhile lands on the next suspension."""
    # Only a task of its own tells an asyncio.timeout inside `f`, which must fire, from one
    # around it, which must not.
    context = copy_context()
    task = Task(f, context=context)
    interruption = await outlast(task, relay=False)
    for variable, value in context.items():
        variable.set(value)
    return outcome(task, interruption)


class Lazy(Generic[T]):
    """Runs `f` on the first `wait`, and keeps its value or error for every later one."""

    def __init__(self, f: Fn[T]) -> None:
        self._f = f
        self._task: Task[T] | None = None
        self._abandoned: Task[T] | None = None
        self._waiters = 0

    async def wait(self) -> T:
        """Return `f`'s result. If every waiter is cancelled so is `f`, until the next `wait`."""
        while True:
            if self._task is None or self._task.cancelled:
                self._task = Task(self._f)
            task = self._task
            self._waiters += 1
            try:
                return await task.wait()
            except WaitedTaskAlreadyCancelled:
                if not (task.cancelled and task is self._abandoned):
                    raise
            finally:
                self._waiters -= 1
                if not self._waiters and not task.done:
                    self._abandoned = task
                    task.cancel()
                    await outlast(task, relay=False)

"""A value that is computed when first wanted."""

from typing import Generic, TypeVar

from .cancellation import Fn
from .errors import WaitedTaskAlreadyCancelled
from .task import Task, outlast

__all__ = ["Lazy"]

T = TypeVar("T")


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

"""Task groups: no task outlives the call that opened its group."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

from . import clock
from .cancellation import Fn
from .errors import BreakFromSpawnLoop, chain, reraise
from .task import Task, protect_from_cancel
from .waiting import Latch

T = TypeVar("T")


class TaskGroup:
    """The children of one `with_task_group` call."""

    def __init__(self) -> None:
        self._children: dict[Task[Any], tuple[bool, bool]] = {}  # (no_wait, allow_failure)
        self._awaited = 0
        self._emptied = Latch()
        self._grace: float | None = None  # What children are cancelled with; None while running.
        self._stopped_by_caller = False
        self._errors: list[BaseException] = []
        self._defers: list[Fn[object]] = []
        self._finished = False

    def spawn(
        self,
        f: Fn[T],
        *,
        no_wait: bool = False,
        allow_failure: bool = False,
        name: str | None = None,
        context: Context | None = None,
    ) -> Task[T]:
        """Start `f` as a child, and return its handle.

        A `no_wait` child is cancelled once only such children are left. The error of an
        `allow_failure` child shows on its handle, and does not fail the group.
        """
        if self._emptied.is_set:
            raise RuntimeError("Cannot spawn into a task group whose tasks have all ended.")
        task = Task(f, self._child_ended, name, context)
        self._children[task] = (no_wait, allow_failure)
        if not no_wait:
            self._awaited += 1
        if self._grace is not None:
            task.cancel(grace=self._grace)
        return task

    def spawn_bg(
        self,
        f: Fn[object],
        *,
        no_wait: bool = False,
        allow_failure: bool = False,
        name: str | None = None,
        context: Context | None = None,
    ) -> None:
        """Like `spawn`, for a child whose handle is not needed."""
        self.spawn(f, no_wait=no_wait, allow_failure=allow_failure, name=name, context=context)

    def spawn_loop(
        self,
        f: Fn[object],
        *,
        no_wait: bool = False,
        allow_failure: bool = False,
        retry: clock.RetryMethod | None = None,
        max_retry: int | None = None,
        fatal_error: Callable[[Exception], bool] | None = None,
        name: str | None = None,
    ) -> None:
        """Call `f` over and over in one child, until it raises `BreakFromSpawnLoop`.

        With `retry`, each round is a fresh call of the function `retry`.
        """

        def is_fatal(error: Exception) -> bool:
            return isinstance(error, BreakFromSpawnLoop) or bool(fatal_error and fatal_error(error))

        async def loop() -> None:
            with suppress(BreakFromSpawnLoop):
                while True:
                    if retry is None:
                        await f()
                    else:
                        await clock.retry(retry, f, max_retry=max_retry, fatal_error=is_fatal)
                    await clock.pause()

        self.spawn(loop, no_wait=no_wait, allow_failure=allow_failure, name=name)

    def add_defer(self, block: Fn[object]) -> None:
        """Run `block`, protected, after every child has ended. The last added runs first."""
        if self._finished:
            raise RuntimeError("Cannot add a defer to a task group that has finished.")
        self._defers.append(block)

    async def return_immediately(self) -> None:
        """Cancel every child, the caller included if it is one, and let the group succeed."""
        self._stop()
        await clock.pause()

    def _child_ended(self, task: Task[Any], error: BaseException | None) -> None:
        no_wait, allow_failure = self._children.pop(task)
        if not no_wait:
            self._awaited -= 1
        if error is not None and not allow_failure:
            self._errors.append(error)
        if self._errors or not self._awaited:
            self._stop()
        if not self._children:
            self._emptied.set()

    def _stop(self) -> None:
        if self._grace is None:
            self._cancel_children(0)

    def _caller_cancelled(self, grace: float) -> None:
        if self._grace is None:
            self._stopped_by_caller = True
        if self._grace is None or grace < self._grace:
            self._cancel_children(grace)

    def _cancel_children(self, grace: float) -> None:
        self._grace = grace
        for task in self._children:
            task.cancel(grace=grace)

    async def _finish(self) -> None:
        interruption = await self._emptied.outlast(self._caller_cancelled)
        while self._defers:
            try:
                await protect_from_cancel(self._defers.pop())
            except BaseException as error:
                self._errors.append(error)
        self._finished = True
        if interruption:
            if self._stopped_by_caller and not self._errors:
                raise interruption.error
            interruption.postpone()
        if self._errors:
            reraise(chain(self._errors))


async def with_task_group(f: Callable[[TaskGroup], Awaitable[object]]) -> None:
    """Run `f` as the first child of a new group, and return when all its children have ended.

    A child's failure cancels the others and is raised here, as itself.
    """
    group = TaskGroup()
    group.spawn(lambda: f(group))
    await group._finish()

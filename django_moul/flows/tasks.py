"""The asyncio tasks of one handler, which may take steps side by side."""

import asyncio
import heapq
from collections.abc import Callable
from contextvars import ContextVar
from itertools import count
from traceback import walk_tb
from typing import Any

Task = asyncio.Task[Any]

# The passes of the event loop in which an answer or an exception can get from a step to the code
# that awaits it. Each `gather`, `wait` or task in between takes two.
PASSES = 12

# The tasks that have taken steps in this context: the current one, and those that started it.
_lineage = ContextVar[tuple[Task, ...]]("django_moul.lineage", default=())


class Tasks:
    def __init__(self, handler_task_id: int) -> None:
        self._handler_task_id = handler_task_id
        self._known: set[Task] = set()
        self._asking: list[tuple[float, int, asyncio.Future[None]]] = []
        self._arrivals = count()
        self.waits: list[str] = []  # The kinds of the waits that have been called and not ended.
        self.one_wait = asyncio.Lock()

    def enter(self) -> None:
        """Note that the current task is taking a step."""
        task = asyncio.current_task()
        if task and task not in self._known:
            self._known.add(task)
            _lineage.set((*_lineage.get(), task))

    def beside(self, error: BaseException) -> Callable[[], bool]:
        """For a step that has just failed, a test of whether its caller merely runs beside that.

        Any other task may be acting on the exception. To mistake a sibling for such a task stores
        a failure that a retry might have mended. The opposite could refund an order and ship it.
        """
        others = self._known.difference(_lineage.get())

        def is_sibling() -> bool:
            # The caller may be on a thread, to which its task has given a copy of its context.
            task = next(reversed(_lineage.get()), None)
            if task is None or task not in others or id(task) == self._handler_task_id:
                return False
            frame = getattr(task.get_coro(), "cr_frame", None)
            return all(reached is not frame for reached, _ in walk_tb(error.__traceback__))

        return is_sibling

    async def in_order(self, position: float) -> None:
        """Return once the tasks that ask for earlier positions have had time to act on theirs."""
        loop = asyncio.get_running_loop()
        if not self._asking:
            loop.call_soon(self._let_next_go, PASSES)
        future = loop.create_future()
        heapq.heappush(self._asking, (position, next(self._arrivals), future))
        await future

    def _let_next_go(self, passes_left: int) -> None:
        if not passes_left:
            *_, future = heapq.heappop(self._asking)
            if not future.cancelled():
                future.set_result(None)
        if self._asking:
            passes_left = passes_left - 1 if passes_left else PASSES
            asyncio.get_running_loop().call_soon(self._let_next_go, passes_left)

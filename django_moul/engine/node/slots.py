"""Where a node's jobs run. A slot goes from job to job, on a thread or on the event loop.

The dispatcher adds to `waiting` and takes from `finished`. Slots take from `waiting`, and keep
their jobs in `running` meanwhile. No lock guards these, since a lock would cost more than a tiny
job: every thread uses only single operations on them, which are atomic.
"""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

from django_moul.core.outcomes import Ending, Outcome
from django_moul.core.threads import SerialExecutor
from django_moul.engine.attempt.attempt import CLEANUP, Attempt
from django_moul.engine.attempt.executor import aexecute, execute
from django_moul.engine.node.crowding import Crowding
from django_moul.engine.node.orm_threads import OrmThreadPool
from django_moul.engine.shared import Ledger
from django_moul.runtime import TaskGroup

logger = logging.getLogger("django_moul")

# A busy event loop frees the GIL too briefly for another thread to take it, and too often for the
# interpreter to force a switch. So it pauses for the dispatcher after this many async jobs.
JOBS_BETWEEN_PAUSES = 50


class Slots:
    def __init__(
        self,
        size: int,
        group: TaskGroup,
        threads: ThreadPoolExecutor | SerialExecutor,
        orm_threads: OrmThreadPool,
        ledger: Ledger,
    ) -> None:
        self.waiting: deque[Attempt] = deque()
        self.running: set[Attempt] = set()
        self.finished: deque[Attempt] = deque()
        self.on_idle: Callable[[], None] = lambda: None
        self.crowding = Crowding(size)
        self.ledger = ledger
        self._free = deque([None] * size)  # One item for each free slot.
        self._group = group
        self._threads = threads
        self.orm_threads = orm_threads
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()

    def occupy(self, *, on_loop: bool = False) -> None:
        """Put one free slot to work. It will do the same, so that quick jobs wake few threads.

        On the event loop there is no thread to wake, so async jobs all start at once.
        """
        while self.waiting and len(self._free) > self.crowding.resting:
            try:
                self._free.pop()
            except IndexError:
                return
            attempt = self._take()
            if not attempt:
                self._free.append(None)
            elif on_loop and attempt.is_async:
                self._spawn(attempt)
            else:
                self._launch(attempt)
                return

    def hand_back(self) -> None:
        """Give up the job that has waited longest."""
        if attempt := self._take():
            self.decline(attempt)

    def decline(self, attempt: Attempt) -> None:
        attempt.outcome = Outcome(attempt.claim, Ending.UNSTARTED)
        self.finished.append(attempt)
        self.running.discard(attempt)

    def interrupt(self, attempt: Attempt) -> None:
        def cancel() -> None:
            if attempt.task:
                attempt.task.cancel(grace=CLEANUP)

        now = time.monotonic()
        if now < attempt.interrupted_at:
            attempt.interrupted_at = now
            self._loop.call_soon_threadsafe(cancel)

    def interrupt_all(self) -> None:
        for _ in range(len(self.waiting)):
            self.hand_back()
        for attempt in self.running.copy():
            self.interrupt(attempt)

    def _take(self) -> Attempt | None:
        try:
            attempt = self.waiting.popleft()
        except IndexError:
            return None
        self.running.add(attempt)
        return attempt

    def _finish(self, attempt: Attempt, outcome: Outcome) -> None:
        # The ledger comes first: once the job is in `finished`, its cell may go to another.
        self.ledger.note_end(attempt.cell, outcome)
        attempt.outcome = outcome
        self.finished.append(attempt)
        self.running.discard(attempt)

    def _launch(self, attempt: Attempt | None) -> None:
        """Pass a slot to wherever its next job runs, or free it."""
        if not attempt:
            self._free.append(None)
            self.occupy()  # A job may have come while the slot seemed busy.
            self.on_idle()
        elif attempt.is_async:
            self._loop.call_soon_threadsafe(self._enter_loop, attempt)
        else:
            self._threads.submit(self._run_on_thread, attempt)

    def _run_on_thread(self, attempt: Attempt | None) -> None:
        try:
            self.occupy()
            self.orm_threads.prepare_thread()
            while attempt and not attempt.is_async:
                self._run(attempt)
                must_rest = len(self._free) < self.crowding.resting
                attempt = None if must_rest else self._take()
            self._launch(attempt)
        except BaseException:  # The pool would hide it, and the job stay executing for ever.
            try:
                logger.exception("A slot failed, and takes its node with it.")
            finally:
                os._exit(1)

    def _run(self, attempt: Attempt) -> None:
        self.ledger.note_start(attempt.cell, attempt.claim)
        outcome = self._context.copy().run(execute, attempt)
        attempt.has_ended = True
        self._finish(attempt, self.orm_threads.finish(attempt, outcome))

    def _enter_loop(self, attempt: Attempt) -> None:
        self._spawn(attempt)
        self.occupy(on_loop=True)

    def _spawn(self, attempt: Attempt) -> None:
        run = partial(self._run_on_loop, attempt)
        attempt.task = self._group.spawn(run, name=attempt.claim.id, context=self._context.copy())

    async def _run_on_loop(self, attempt: Attempt) -> None:
        self.ledger.note_start(attempt.cell, attempt.claim)
        outcome = await aexecute(attempt)
        attempt.has_ended = True
        attempt.task = None
        self._finish(attempt, await self.orm_threads.afinish(attempt, outcome))
        if len(self.waiting) % JOBS_BETWEEN_PAUSES == JOBS_BETWEEN_PAUSES - 1:
            time.sleep(0)
        following = self._take()
        if following and following.is_async:
            self._spawn(following)
        else:
            self._launch(following)

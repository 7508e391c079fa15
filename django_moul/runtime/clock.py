"""Telling the time and waiting for it."""

import asyncio
import time

from .cancellation import cancel_point
from .errors import TimerCancelled
from .waiting import WaitList

__all__ = ["Timer", "now", "pause", "sleep"]


def now() -> float:
    """Seconds since the Unix epoch."""
    return time.time()


async def sleep(seconds: float) -> None:
    """Suspend the running task for `seconds`."""
    cancel_point()
    await asyncio.sleep(seconds)


async def pause() -> None:
    """Give every other ready task a turn."""
    await sleep(0)


class Timer:
    """A countdown that starts at once, and that any number of tasks can wait for."""

    def __init__(self, duration: float) -> None:
        self.duration = duration
        self._loop = asyncio.get_running_loop()
        self._waiters: WaitList[None] = WaitList()
        self._error: Exception | None = None
        self._countdown: asyncio.Handle | None = None
        self.refresh()

    async def wait(self) -> None:
        """Return once the timer has expired, or raise if it is cancelled."""
        if self._error is not None:
            raise self._error.with_traceback(None)
        if self._countdown is not None:
            await self._waiters.wait(timed=True)

    def refresh(self) -> None:
        """Count the whole duration again from now, unless the timer was cancelled."""
        if self._error is None:
            self._stop()
            self._countdown = self._loop.call_later(self.duration, self._expire)

    def cancel(self, error: Exception | None = None) -> None:
        """Fail present and future waiters with `error`, by default `TimerCancelled`."""
        if self._error is None:
            self._stop()
            self._error = TimerCancelled("The timer was cancelled.") if error is None else error
            self._waiters.fail_all(self._error)

    def _expire(self) -> None:
        self._countdown = None
        self._waiters.wake_all(None)

    def _stop(self) -> None:
        if self._countdown is not None:
            self._countdown.cancel()

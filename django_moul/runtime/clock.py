"""Telling the time and waiting for it: sleeps, timers, and the delays between retries."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, repeat
from typing import TypeAlias, TypeVar

from .cancellation import Fn, cancel_point
from .errors import TimerCancelled
from .waiting import WaitList

T = TypeVar("T")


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


@dataclass(frozen=True, slots=True)
class Immediate:
    """Try again as soon as other tasks have had a turn."""

    def delays(self) -> Iterator[float]:
        return repeat(0)


@dataclass(frozen=True, slots=True)
class FixedDelay:
    """Wait the same time after every failure."""

    seconds: float

    def delays(self) -> Iterator[float]:
        return repeat(self.seconds)


@dataclass(frozen=True, slots=True)
class ExponentialDelay:
    """Wait `initial` seconds, then `factor` times longer after each failure, up to `maximum`."""

    initial: float
    factor: float
    maximum: float

    def delays(self) -> Iterator[float]:
        delay = min(self.initial, self.maximum)
        while True:
            yield delay
            delay = min(delay * self.factor, self.maximum)


RetryMethod: TypeAlias = Immediate | FixedDelay | ExponentialDelay


async def retry(
    strategy: RetryMethod,
    f: Fn[T],
    *,
    max_retry: int | None = None,
    fatal_error: Callable[[Exception], bool] | None = None,
) -> T:
    """Call `f` until it returns, its error is fatal, or `max_retry` retries are used up."""
    if max_retry is not None and max_retry < 0:
        raise ValueError(f"max_retry must not be negative, but is {max_retry}.")
    for delay in islice(strategy.delays(), max_retry):
        try:
            return await f()
        except Exception as error:
            if fatal_error is not None and fatal_error(error):
                raise
        await sleep(delay)
    return await f()

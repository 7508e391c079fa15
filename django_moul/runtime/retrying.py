"""Calling a function until it succeeds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, repeat
from typing import TypeAlias, TypeVar

from .cancellation import Fn
from .clock import sleep

__all__ = ["ExponentialDelay", "FixedDelay", "Immediate", "RetryMethod", "retry"]

T = TypeVar("T")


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

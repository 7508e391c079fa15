"""Passing items between tasks."""

from collections import deque
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeAlias, TypeVar, overload

from .errors import QueueAlreadyClosed
from .waiting import WaitList

__all__ = ["Blocking", "DiscardLatest", "DiscardOldest", "Queue", "QueueKind", "Unbounded"]

T = TypeVar("T")
D = TypeVar("D")


@dataclass(frozen=True)
class Unbounded:
    """The queue is never full."""


@dataclass(frozen=True)
class _Bounded:
    size: int
    _smallest: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if self.size < self._smallest:
            raise ValueError(f"The size of {self} must be at least {self._smallest}.")


class Blocking(_Bounded):
    """`put` waits for room. With size 0, it waits for a reader."""

    _smallest = 0


class DiscardOldest(_Bounded):
    """`put` makes room by dropping the oldest item."""


class DiscardLatest(_Bounded):
    """`put` drops its own item when there is no room."""


QueueKind: TypeAlias = Unbounded | Blocking | DiscardOldest | DiscardLatest


class Queue(Generic[T]):
    """A first-in, first-out queue. A `put` or `get` that raises has moved no item."""

    def __init__(self, kind: QueueKind = Unbounded()) -> None:
        if not isinstance(kind, QueueKind):
            raise TypeError(f"Expected a queue kind, such as Blocking(10), but got {kind!r}.")
        self._kind = kind
        self._items: deque[T] = deque()
        self._readers: WaitList[T] = WaitList()
        self._writers: WaitList[None] = WaitList()
        self._closed: Exception | None = None

    async def put(self, item: T) -> None:
        """Add `item`. If the queue is full, its kind decides what happens."""
        if self.try_put(item):
            return
        if isinstance(self._kind, Blocking):
            await self._writers.wait(on_wake=lambda: self._items.append(item))
        elif isinstance(self._kind, DiscardOldest):
            self._items.popleft()
            self._items.append(item)

    def try_put(self, item: T) -> bool:
        """Add `item` if there is room, and say whether there was. This never discards."""
        self._raise_if_closed()
        if self._readers.wake(item):
            return True
        if isinstance(self._kind, _Bounded) and len(self._items) >= self._kind.size:
            return False
        self._items.append(item)
        return True

    async def get(self) -> T:
        """Take the oldest item, waiting for one if need be."""
        return self._items.popleft() if self._prepare_item() else await self._readers.wait()

    @overload
    def try_get(self) -> T | None: ...
    @overload
    def try_get(self, default: D) -> T | D: ...
    def try_get(self, default: object = None) -> object:
        """Take the oldest item, or return `default` if there is none."""
        return self._items.popleft() if self._prepare_item() else default

    def close(self, error: Exception | None = None, *, clear: bool = False) -> None:
        """Fail waiting and later calls with `error`, by default `QueueAlreadyClosed`.

        Items already in the queue can still be taken, unless `clear` drops them.
        """
        if clear:
            self._items.clear()
        if self._closed is None:
            self._closed = QueueAlreadyClosed("The queue is closed.") if error is None else error
            self._readers.fail_all(self._closed)
            self._writers.fail_all(self._closed)

    def _prepare_item(self) -> bool:
        self._writers.wake(None)
        if not self._items:
            self._raise_if_closed()
        return bool(self._items)

    def _raise_if_closed(self) -> None:
        if self._closed is not None:
            raise self._closed.with_traceback(None)

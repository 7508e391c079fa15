"""Taking turns and passing items between tasks, first come first served."""

from collections import deque
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeAlias, TypeVar, overload

from .errors import QueueAlreadyClosed
from .waiting import WaitList

T = TypeVar("T")
D = TypeVar("D")


class Semaphore:
    """`size` permits, of which `initial_value` (by default all) start out free."""

    def __init__(self, size: int, *, initial_value: int | None = None) -> None:
        free = size if initial_value is None else initial_value
        if size < 1:
            raise ValueError(f"A semaphore's size must be at least 1, but is {size}.")
        if not 0 <= free <= size:
            raise ValueError(f"initial_value must be between 0 and {size}, but is {free}.")
        self._size = size
        self._free = free
        self._waiters: WaitList[None] = WaitList()

    async def acquire(self) -> None:
        """Take a permit, waiting if need be. A call that raises has taken none."""
        if not self.try_acquire():
            await self._waiters.wait()

    def try_acquire(self) -> bool:
        """Take a permit if one is free, and say whether one was."""
        if not self._free:
            return False
        self._free -= 1
        return True

    def release(self) -> None:
        """Give a permit back. It goes straight to the oldest waiter, if there is one."""
        if self._free == self._size:
            raise RuntimeError(f"{type(self).__name__} released more often than acquired.")
        if not self._waiters.wake(None):
            self._free += 1

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *_: object) -> None:
        self.release()


class Mutex(Semaphore):
    """A semaphore with one permit."""

    def __init__(self) -> None:
        super().__init__(1)


class Cond:
    """A condition variable. It needs no lock, as tasks only switch where they suspend."""

    def __init__(self) -> None:
        self._waiters: WaitList[None] = WaitList()

    async def wait(self) -> None:
        """Wait for the next signal or broadcast. Earlier ones are not remembered."""
        await self._waiters.wait()

    def signal(self) -> None:
        """Wake the oldest waiter."""
        self._waiters.wake(None)

    def broadcast(self) -> None:
        """Wake every waiter."""
        self._waiters.wake_all(None)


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

"""Taking turns, first come first served."""

from .waiting import WaitList

__all__ = ["Cond", "Mutex", "Semaphore"]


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

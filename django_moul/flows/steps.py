"""Taking a step: calling a function once, and storing what came of it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from asgiref.sync import sync_to_async

from django_moul import runtime
from django_moul.exceptions import JobInterrupted
from django_moul.flows import journal, values
from django_moul.flows.journal import Entry, Kind
from django_moul.flows.replay import Replay
from django_moul.jobs.context import RunningStep
from django_moul.serialization import Codec

T = TypeVar("T")


async def on_thread(function: Callable[..., T], *args: Any) -> T:
    """A thread cannot be cancelled, and what it stores the handler must hear of. So we wait."""
    return await runtime.protect_from_cancel(partial(sync_to_async(function), *args))


class Step:
    def __init__(self, replay: Replay, name: str, codec: Codec, kind: Kind = "step") -> None:
        self._replay = replay
        self._name = name
        self._codec = codec
        self._kind = kind
        self._running = RunningStep(name)

    def take(self, call: Callable[[], Any]) -> Any:
        entry = self._replay.recall(self._name, self._kind)
        if entry is None:
            self._replay.running.add(self._name)
            try:
                self._begin()
                entry = self._finish(call)
            finally:
                self._replay.running.discard(self._name)
        return self._replay.answer(entry, self._read)

    async def atake(self, call: Callable[[], Any], is_async: bool) -> Any:
        replay = self._replay
        tasks = replay.tasks
        tasks.enter()
        if tasks.waits:
            async with tasks.one_wait:  # A wait that was called first may yet end the attempt.
                pass
        entry = replay.recall(self._name, self._kind)
        if entry:
            await tasks.in_order(entry.position)
        else:
            replay.running.add(self._name)
            try:
                await replay.let_others_go_first(self._name)
                entry = await self._arun(call, is_async)
            finally:
                replay.running.discard(self._name)
        if entry.value == journal.LEFT_OUT:
            return await on_thread(replay.answer, entry, self._read)
        return replay.answer(entry, self._read)

    async def _arun(self, call: Callable[[], Any], is_async: bool) -> Entry:
        task = runtime.cancellation.current_task()
        cancels = task.cancelling()
        try:
            if is_async:
                self._replay.begin(self._name, self._kind)
                if self._replay.failures_behind(self._name):
                    await on_thread(self._replay.go_on, self._name)
                result: Entry | Callable[[], Any] = call
            else:
                result = await on_thread(self._run_on_thread, call)
            if not isinstance(result, Entry):
                # Values and failures both pass through the job's one thread, so that the handler
                # gets them in the order of their positions.
                return await on_thread(self._finish, await self._outcome(result, cancels))
            if task.cancelling() > cancels and not self._replay.job.is_stopping:
                raise asyncio.CancelledError  # The handler's own timeout passed meanwhile.
            return result
        except asyncio.CancelledError:
            self._replay.note_cancelled(self._name)
            raise

    def _run_on_thread(self, call: Callable[[], Any]) -> Entry | Callable[[], Any]:
        """A function that only looks sync, such as a lambda, leaves its work for the event loop."""
        self._begin()
        value = self._call(call)
        return (lambda: value) if inspect.isawaitable(value) else self._finish(lambda: value)

    async def _outcome(self, call: Callable[[], Awaitable[Any]], cancels: int) -> Callable[[], Any]:
        """Await the function, and return one that ends as it did."""
        try:
            with self._running:
                value = await call()
                if inspect.isawaitable(value):
                    value = await value
            if runtime.cancellation.current_task().cancelling() > cancels:
                raise asyncio.CancelledError  # It swallowed that, so its work may be half done.
        except asyncio.CancelledError as error:
            self._replay.note_raised(self._name, error)
            raise
        except Exception as error:
            return partial(_raise, error)
        return lambda: value

    def _begin(self) -> None:
        self._replay.begin(self._name, self._kind)
        self._replay.go_on(self._name)

    def _finish(self, call: Callable[[], Any]) -> Entry:
        value = self._call(call)
        if self._running.was_told_to_stop or self._replay.job.a_thread_was_told_to_stop:
            error = JobInterrupted(f"Step {self._name!r} was told to stop, and is not stored.")
            self._replay.note_raised(self._name, error)
            raise error
        try:
            data, types = values.encode(self._codec, value)
        except ValueError as error:
            self._replay.refuse(f"The value of step {self._name!r} {error}.")
        except Exception as error:  # A dataclass's own checks may raise anything.
            self._replay.refuse(f"The value of step {self._name!r} cannot be read back: {error!r}.")
        entry = self._replay.new(self._name, self._kind, value=data, types=types)
        self._replay.store(entry)
        return entry

    def _read(self, entry: Entry) -> Any:
        return values.decode(self._codec, entry.value, entry.types)

    def _call(self, call: Callable[[], Any]) -> Any:
        try:
            with self._running:
                return call()
        except BaseException as error:
            self._replay.note_raised(self._name, error)
            raise


def _raise(error: BaseException) -> None:
    raise error

"""Entering and leaving the project's middleware, of either kind, around a handler of either kind.

A sync context manager always runs on the thread that runs the job's ORM calls, and an async one
on an event loop. So one middleware has the same effect on sync and async handlers, even when it
changes the state of a database connection, as django-tenants does. A middleware that only sets
context variables can say that it is `async_safe`, which spares async jobs the thread.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async

from django_moul import runtime
from django_moul.core.outcomes import Outcome
from django_moul.engine.attempt.attempt import Attempt

Middleware = Callable[[Attempt], Any]


def run(layers: Sequence[Middleware], attempt: Attempt, call: Callable[[], Outcome]) -> Outcome:
    """Make the call inside these layers, of which the first is outermost."""
    if not layers:
        return call()
    passage = _Passage(attempt)
    try:
        _wrap(layers[0], attempt, lambda: passage.send_out(run(layers[1:], attempt, call)))
    except BaseException as error:
        passage.error = error
    return passage.unchanged_outcome() or attempt.report(passage.new_outcome())


async def arun(
    layers: Sequence[Middleware], attempt: Attempt, call: runtime.Fn[Outcome]
) -> Outcome:
    if not layers:
        return await call()
    passage = _Passage(attempt)

    async def run_inner_layers() -> None:
        passage.send_out(await arun(layers[1:], attempt, call))

    try:
        await _awrap(layers[0], attempt, run_inner_layers)
    except BaseException as error:
        passage.error = error
    return passage.unchanged_outcome() or await attempt.areport(passage.new_outcome())


class _Passage:
    """The way of an attempt's ending out through one middleware, which may change it."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._outcome: Outcome | None = None
        self.error: BaseException | None = None  # What came out of the middleware.

    def send_out(self, outcome: Outcome) -> None:
        """Keep the outcome so far, and raise its exception again for the middleware to see."""
        self._outcome = outcome
        if self._attempt.exception is not None:
            raise self._attempt.exception

    def unchanged_outcome(self) -> Outcome | None:
        """The outcome so far, unless the middleware swallowed its exception or raised one."""
        if self.error is self._attempt.exception or self._attempt.cancelled:
            return self._outcome
        return None

    def new_outcome(self) -> Outcome:
        self._attempt.forget_errors()
        if self.error is None:
            return self._attempt.returned(None)
        return self._attempt.raised(self.error)


def _wrap(layer: Middleware, attempt: Attempt, call: Callable[[], None]) -> None:
    manager = layer(attempt)
    if not isinstance(manager, AbstractContextManager):
        return async_to_sync(_run_within)(manager, sync_to_async(call))
    with manager:
        return call()


async def _awrap(layer: Middleware, attempt: Attempt, call: runtime.Fn[None]) -> None:
    if not _is_made_for_event_loop(layer):
        return await _run_from_thread(partial(layer, attempt), call)
    manager = layer(attempt)
    if isinstance(manager, AbstractAsyncContextManager):
        return await _run_within(manager, call)
    with manager:
        return await call()


def _is_made_for_event_loop(layer: Middleware) -> bool:
    return (
        getattr(layer, "async_safe", False)
        or hasattr(layer, "__aenter__")
        or inspect.isasyncgenfunction(inspect.unwrap(layer))
    )


async def _run_within(manager: AbstractAsyncContextManager[Any], call: runtime.Fn[None]) -> None:
    async with manager:
        await call()


async def _run_from_thread(make_manager: Callable[[], Any], call: runtime.Fn[None]) -> None:
    """Make, enter and leave a context manager on the job's ORM thread, around an async call."""
    thread = _OrmThread()
    manager = await thread.call(make_manager)
    if isinstance(manager, AbstractAsyncContextManager):
        return await _run_within(manager, call)
    await thread.call(manager.__enter__)
    try:
        await call()
    except BaseException as error:
        if not await thread.call(manager.__exit__, type(error), error, error.__traceback__):
            raise
    else:
        await thread.call(manager.__exit__, None, None, None)
    return None


class _OrmThread:
    """Makes calls on the job's ORM thread, all in one context, whose changes the job then sees.

    Plain `sync_to_async` copies the context for each call. That would break a middleware which
    resets a context variable as it leaves, since a token works only in the context that made it.
    """

    def __init__(self) -> None:
        self._context: Context | None = None

    async def call(self, function: Callable[..., Any], *args: object) -> Any:
        # Cancellation must wait, or a middleware could be entered and never left.
        on_thread = sync_to_async(self._call_and_share)
        return await runtime.protect_from_cancel(partial(on_thread, function, *args))

    def _call_and_share(self, function: Callable[..., Any], *args: object) -> Any:
        if self._context is None:
            # Copied here, since asgiref shows a Local's values only to the thread that has them.
            self._context = copy_context()
        before = dict(self._context)
        try:
            return self._context.run(function, *args)
        finally:
            # Whatever is set in this thread's own context, asgiref carries back to the job.
            for variable, value in self._context.items():
                if variable not in before or before[variable] is not value:
                    variable.set(value)

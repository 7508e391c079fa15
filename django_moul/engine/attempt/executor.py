"""Running one attempt: its arguments, the middleware, the handler and the report of a failure.

`execute` runs a sync handler on the caller's thread, and `aexecute` runs an async one on the
caller's event loop. They take the same steps. Each call needs a `contextvars` context of its own,
and the loop needs `subprocesses.track`.

The project's sync code (receivers, log handlers, backoff functions, most middleware) may block or
use the ORM. So `aexecute` runs it on the job's ORM thread, never on the event loop.
"""

import asyncio
import inspect
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.urls import set_script_prefix

from django_moul import conf, runtime, signals
from django_moul.core.outcomes import Ending, Outcome
from django_moul.engine.attempt import atomic, middleware, subprocesses
from django_moul.engine.attempt.attempt import CLEANUP, Attempt
from django_moul.exceptions import CannotRun
from django_moul.jobs.context import CURRENT

# A handler with its arguments bound.
Call = Callable[[], Any]

# A job has no deadline while it waits for a database connection. We then look again this often.
PAUSE_SECONDS = 0.1


def execute(attempt: Attempt) -> Outcome:
    call = _prepare(attempt)
    if isinstance(call, Outcome):
        outcome = attempt.report(call)
    else:
        outcome = _run_in_middleware(attempt, call)
    return attempt.close(outcome)


async def aexecute(attempt: Attempt) -> Outcome:
    call = _prepare(attempt)
    if isinstance(call, Outcome):
        outcome = await attempt.areport(call)
    else:
        outcome = await _arun_in_middleware(attempt, call)
    return attempt.close(outcome)


def _prepare(attempt: Attempt) -> Call | Outcome:
    """Return the call to make, or the outcome of a job that cannot start."""
    CURRENT.set(attempt)
    if script_prefix := conf.settings().script_prefix:
        # django.setup() does this for a management command, but only on the main thread.
        set_script_prefix(script_prefix)
    if not attempt.handler:
        return attempt.unfit(
            CannotRun(f"No worker named {attempt.worker!r} is declared here; see MOUL['IMPORTS'].")
        )
    try:
        call = attempt.bind()
    except Exception as error:  # A dataclass's own checks may raise anything.
        return attempt.unfit(CannotRun(str(error)))
    attempt.begin()
    if attempt.interrupted_at <= attempt.started:
        return Outcome(attempt.claim, Ending.UNSTARTED)
    return call


# Sync handlers, from the outside in.


def _run_in_middleware(attempt: Attempt, call: Call) -> Outcome:
    layers = attempt.layers()
    if not layers:
        return _run(attempt, call)
    return middleware.run(layers, attempt, partial(_run, attempt, call))


def _run(attempt: Attempt, call: Call) -> Outcome:
    """Run the handler and report its failure, while the middleware's tenant is still in force."""
    assert attempt.handler
    try:
        if signals.job_started.receivers:
            attempt.announce()
        if attempt.handler.atomic:
            outcome = atomic.run(attempt, partial(_call_handler, attempt, call))
        else:
            outcome = attempt.returned(_call_handler(attempt, call))
    except BaseException as error:
        outcome = attempt.raised(error)
    return attempt.report(outcome) if outcome.failure else outcome


def _call_handler(attempt: Attempt, call: Call) -> object:
    try:
        value = call()
        if value is not None and inspect.isawaitable(value):
            # A sync decorator has hidden an async function, whose work is still to be done.
            value = async_to_sync(_wait_for)(value)
    except BaseException as error:
        if attempt.is_forked:
            subprocesses.end_fork(error)
        raise
    if attempt.is_forked:
        subprocesses.end_fork()
    return value


async def _wait_for(awaitable: Awaitable[object]) -> object:
    return await awaitable


# Async handlers, from the outside in.


def _arun_in_middleware(attempt: Attempt, call: Call) -> Awaitable[Outcome]:
    layers = attempt.layers()
    if not layers and not attempt.claim.timeout:
        return _arun(attempt, call)
    run = partial(middleware.arun, layers, attempt, partial(_arun, attempt, call))
    return _until_deadline(attempt, run)


async def _until_deadline(attempt: Attempt, call: runtime.Fn[Outcome]) -> Outcome:
    if not attempt.claim.timeout:
        return await call()
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        time_left = attempt.deadline - time.monotonic()
        if time_left > 0:
            timer = loop.call_later(time_left if time_left < math.inf else PAUSE_SECONDS, check)
        else:
            task.cancel(grace=CLEANUP)

    timer = loop.call_later(attempt.deadline - time.monotonic(), check)
    task = runtime.Task(call)
    interruption = await runtime.task.outlast(task, relay=True, timed=True)
    timer.cancel()
    return runtime.task.outcome(task, interruption)


async def _arun(attempt: Attempt, call: Call) -> Outcome:
    try:
        if signals.job_started.receivers:
            await sync_to_async(attempt.announce)()
        outcome = attempt.returned(await call())
    except BaseException as error:
        outcome = attempt.raised(error)
    if attempt.is_forked:
        subprocesses.end_fork(attempt.exception)
    if attempt.subprocesses and outcome.ending is not Ending.COMPLETED:
        subprocesses.end_awaited(attempt)
    return await attempt.areport(outcome) if outcome.failure else outcome

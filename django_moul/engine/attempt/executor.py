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
from collections.abc import Awaitable
from functools import partial

from asgiref.sync import async_to_sync, sync_to_async
from django.urls import set_script_prefix

from django_moul import conf, runtime, signals
from django_moul.core.outcomes import Ending, Outcome
from django_moul.engine.attempt import atomic, middleware, subprocesses
from django_moul.engine.attempt.attempt import CLEANUP, Attempt, Call
from django_moul.exceptions import CannotRun
from django_moul.jobs.context import CURRENT

# A job has no deadline while it waits for a database connection. We then look again this often.
PAUSE_SECONDS = 0.1


def execute(attempt: Attempt) -> Outcome:
    try:
        call = _prepare(attempt)
    except CannotRun as error:
        return attempt.close(attempt.report(attempt.unfit(error)))
    attempt.begin()
    if attempt.interrupted_at <= attempt.started:
        return Outcome(attempt.claim, Ending.UNSTARTED)
    outcome = middleware.run(attempt.layers(), attempt, partial(_run, attempt, call))
    return attempt.close(outcome)


def _run(attempt: Attempt, call: Call) -> Outcome:
    """The steps within the middleware, so that a failure is reported with its tenant in force."""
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


async def aexecute(attempt: Attempt) -> Outcome:
    try:
        call = _prepare(attempt)
    except CannotRun as error:
        return attempt.close(await attempt.areport(attempt.unfit(error)))
    attempt.begin()
    if attempt.interrupted_at <= attempt.started:
        return Outcome(attempt.claim, Ending.UNSTARTED)
    run = partial(_arun, attempt, call)
    if layers := attempt.layers():
        run = partial(middleware.arun, layers, attempt, run)
    outcome = await (_until_deadline(attempt, run) if attempt.claim.timeout else run())
    return attempt.close(outcome)


async def _arun(attempt: Attempt, call: Call) -> Outcome:
    try:
        if signals.job_started.receivers:
            await sync_to_async(attempt.announce)()
        outcome = attempt.returned(await _acall_handler(attempt, call))
    except BaseException as error:
        outcome = attempt.raised(error)
    if attempt.is_forked:
        subprocesses.end_fork(attempt.exception)
    if attempt.subprocesses and outcome.ending is not Ending.COMPLETED:
        subprocesses.end_awaited(attempt)
    return await attempt.areport(outcome) if outcome.failure else outcome


def _prepare(attempt: Attempt) -> Call:
    """Make this the current job, and return the call to make."""
    CURRENT.set(attempt)
    if script_prefix := conf.settings().script_prefix:
        # django.setup() does this for a management command, but only on the main thread.
        set_script_prefix(script_prefix)
    if not attempt.handler:
        raise CannotRun(
            f"No worker named {attempt.worker!r} is declared here; see MOUL['IMPORTS']."
        )
    try:
        return attempt.bind()
    except Exception as error:  # A dataclass's own checks may raise anything.
        raise CannotRun(str(error)) from None


def _call_handler(attempt: Attempt, call: Call) -> object:
    try:
        value = call()
        if value is not None and inspect.isawaitable(value):
            # A sync decorator has hidden an async function, whose work is still to be done.
            value = async_to_sync(_wait_for)(value)
    except BaseException as error:
        if attempt.is_forked:
            subprocesses.end_fork(error)
        if attempt.is_flow:
            attempt.wind_up(error)
        raise
    if attempt.is_forked:
        subprocesses.end_fork()
    if attempt.is_flow:
        attempt.wind_up(None)
    return value


async def _acall_handler(attempt: Attempt, call: Call) -> object:
    attempt.handler_task_id = id(asyncio.current_task())
    try:
        value = await call()
    except BaseException as error:
        if attempt.is_flow and not attempt.is_forked:
            await attempt.awind_up(error)
        raise
    if attempt.is_flow and not attempt.is_forked:
        await attempt.awind_up(None)
    return value


async def _wait_for(awaitable: Awaitable[object]) -> object:
    return await awaitable


async def _until_deadline(attempt: Attempt, call: runtime.Fn[Outcome]) -> Outcome:
    """Cancel an async job when its time is up. A sync one can only be told, by `cancelled`."""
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

"""Ending the processes that a handler starts, where they would otherwise do harm.

A child made by `os.fork()` is a copy of the whole node. If it came back from the handler into the
engine, it would run the node's jobs a second time, over the node's own connections.

When an async handler is stopped or fails, asyncio cancels its wait for a subprocess and leaves the
process running, so each attempt would add another.
"""

import asyncio
import os
import sys
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import psutil

from django_moul.engine.attempt.attempt import Attempt
from django_moul.jobs.context import CURRENT

T = TypeVar("T")


def ending_forks(call: Callable[[], T]) -> T:
    """Make a call on one of an async handler's threads, from which no child may come back."""
    parent = os.getpid()
    try:
        value = call()
    except BaseException as error:
        if os.getpid() != parent:
            end_fork(error)
        raise
    if os.getpid() != parent:
        end_fork()
    return value


def end_fork(error: BaseException | None = None) -> NoReturn:
    """Exit as a script would, but without the exit hooks, which belong to the parent."""
    status = 1
    try:
        status = _exit_status(error)
        for stream in sys.stdout, sys.stderr:
            with suppress(Exception):
                stream.flush()
    finally:
        os._exit(status)


def _exit_status(error: BaseException | None) -> int:
    if error is None:
        return 0
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
        return 1
    if error.code is None or isinstance(error.code, int):
        return (error.code or 0) % 256
    print(error.code, file=sys.stderr)
    return 1


def _mark_attempt() -> None:
    attempt = CURRENT.get(None)
    if isinstance(attempt, Attempt):
        attempt.is_forked = True


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_mark_attempt)


def track(loop: Any) -> None:
    """Have the loop tell each attempt of the subprocesses that it starts. asyncio has no hook."""
    if not isinstance(loop.subprocess_exec, partial):
        loop.subprocess_exec = partial(_start, loop.subprocess_exec)
        loop.subprocess_shell = partial(_start, loop.subprocess_shell)


async def _start(start: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
    transport, protocol = await start(*args, **kwargs)
    attempt = CURRENT.get(None)
    if isinstance(attempt, Attempt):
        running = [other for other in attempt.subprocesses if other.get_returncode() is None]
        attempt.subprocesses = (*running, transport)
    return transport, protocol


def end_awaited(attempt: Attempt) -> None:
    """Kill them and their descendants, since a shell's command would outlive the shell."""
    for transport in attempt.subprocesses:
        if transport.get_returncode() is None and _was_awaited(transport):
            with suppress(psutil.Error):
                process = psutil.Process(transport.get_pid())
                for member in [process, *process.children(recursive=True)]:
                    with suppress(psutil.Error):
                        member.kill()


def _was_awaited(transport: asyncio.SubprocessTransport) -> bool:
    """A process with no pipe to the handler, that nothing waited for, was meant to outlive it."""
    has_pipe = any(transport.get_pipe_transport(descriptor) for descriptor in (0, 1, 2))
    # asyncio's own loop lists every wait here, cancelled or not. Other loops do not say.
    return has_pipe or bool(getattr(transport, "_exit_waiters", True))

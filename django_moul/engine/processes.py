"""Starting a process and stopping it, by a signal or by its parent, in the same way on any system.

A parent holds the write end of a pipe, and its child reads the other end. The pipe closes however
the parent ends, even by SIGKILL. It also carries requests to stop, because on Windows a signal
from another process kills, and because a request can be repeated without counting as a second
signal, which means "stop now".
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Self
from weakref import WeakSet

PIPE_KEY = "DJANGO_MOUL_PARENT"  # In a child's environment, this holds the pipe's descriptor.
IS_POSIX = hasattr(os, "fork")

# Windows has no SIGHUP, and only it has SIGBREAK.
STOP_SIGNALS = [
    signal.Signals[name]
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGBREAK")
    if hasattr(signal, name)
]

_STOP = b"."
_STOP_NOW = b"!"

_write_ends: WeakSet[IO[bytes]] = WeakSet()


class Child:
    """A process that follows this one."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        descriptors: Sequence[int] = (),
        stdin: int | None = None,
    ) -> None:
        read_end, write_end = os.pipe()
        self._pipe = os.fdopen(write_end, "wb", buffering=0)
        _write_ends.add(self._pipe)
        try:
            self.process = _start(command, environment, read_end, descriptors, stdin)
        finally:
            os.close(read_end)

    def stop(self, *, now: bool = False) -> None:
        with suppress(OSError):  # It has exited already.
            self._pipe.write(_STOP_NOW if now else _STOP)

    def close(self) -> None:
        """To the child, this is the same as our death."""
        self._pipe.close()


class Parent:
    """The process that this one follows."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe

    @classmethod
    def inherit(cls) -> Self | None:
        """Take the pipe, so that no subprocess gets it. None unless we are someone's `Child`."""
        if PIPE_KEY not in os.environ:
            return None
        given = int(os.environ.pop(PIPE_KEY))
        pipe = os.dup(given)
        if IS_POSIX:
            os.close(given)
        else:
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), given)
        return cls(pipe)

    def follow(self, stop: Callable[[bool], object]) -> None:
        """Call `stop(now)` on another thread at each request, and when the parent has gone."""

        def listen() -> None:
            while request := os.read(self._pipe, 1):
                stop(request == _STOP_NOW)
            stop(False)

        threading.Thread(target=listen, name="moul-parent", daemon=True).start()

    def die_with_it(self) -> None:
        """Have this process end as soon as the parent does.

        A thread cannot act while another holds the GIL. So the kernel is also asked to send SIGIO,
        which on Linux is fatal, to our whole process group.
        """
        self.follow(lambda now: os._exit(1))
        if sys.platform != "win32":
            with suppress(ImportError):
                import fcntl

                fcntl.fcntl(self._pipe, fcntl.F_SETOWN, -os.getpgrp())
                fcntl.fcntl(self._pipe, fcntl.F_SETFL, os.O_ASYNC)

    def start_follower(self, command: Sequence[str]) -> "subprocess.Popen[bytes]":
        """Start a process that follows our parent too, and so outlives us if we are killed."""
        return _start(command, os.environ, self._pipe)


def _start(
    command: Sequence[str],
    environment: Mapping[str, str],
    pipe: int,
    descriptors: Sequence[int] = (),
    stdin: int | None = None,
) -> "subprocess.Popen[bytes]":
    """The child gets a process group of its own, so that Ctrl-C reaches only its parent."""
    return subprocess.Popen(
        command,
        env={**environment, PIPE_KEY: str(pipe if IS_POSIX else 0)},
        # On Windows a child inherits only its standard streams.
        stdin=stdin if IS_POSIX else pipe,
        pass_fds=[pipe, *descriptors] if IS_POSIX else (),
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _close_write_ends() -> None:
    """A fork's copy of a pipe would hide our death from the child."""
    for pipe in _write_ends:
        pipe.close()


if IS_POSIX:
    os.register_at_fork(after_in_child=_close_write_ends)


@contextmanager
def on_stop_signals(stop: Callable[[], object]) -> Iterator[None]:
    """In this block the signals call `stop`, on the main thread and between any two lines of it."""
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    for number, handler in before.items():
        is_under_nohup = number.name == "SIGHUP" and handler == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, lambda *_: stop())
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def reset_signals_in_forks() -> None:
    """A handler's fork would inherit `stop`, so terminating that process would stop the node."""
    if not IS_POSIX:
        return
    # The signals are held back over the fork, or one might come before the child has reset them.
    block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, STOP_SIGNALS)
    unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, STOP_SIGNALS)

    def reset() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)

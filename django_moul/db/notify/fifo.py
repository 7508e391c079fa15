"""Notifications on one host. Each node listens on a FIFO (a named pipe) that bears its name.

A node and its supervisor both hold the FIFO open. So one that nobody holds proves that both are
dead, which a process id cannot, since ids are reused and differ between containers.

Where there is no folder, or the system has no FIFOs, nothing here has any effect.
"""

import errno
import os
import stat
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Self

LISTING_SECONDS = 0.02  # For this long a sender reuses its list of the nodes.
ABANDONED_SECONDS = 24 * 3600
READ_BYTES = 2**16


class FifoListener:
    def __init__(self, path: Path) -> None:
        # With the write end open too, the FIFO never signals the end of a file.
        self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)

    @classmethod
    def create(cls, folder: str | None, node: str) -> Self | None:
        if folder is None or not hasattr(os, "mkfifo"):
            return None
        # The FIFO gets its name only once it is held, or its node would be taken for dead.
        hidden = Path(folder, f".{node}")
        try:
            os.mkfifo(hidden)
            hidden.chmod(0o622)  # The site may run as another user.
            listener = cls(hidden)
            hidden.rename(Path(folder, node))
        except OSError:
            return None
        return listener

    @classmethod
    def open(cls, folder: str | None, node: str) -> Self | None:
        """Listen on the FIFO that the node's supervisor has created, if it could."""
        with suppress(OSError):
            if node in _nodes(folder):
                return cls(Path(f"{folder}/{node}"))
        return None

    def fileno(self) -> int:
        return self._fd

    def heard(self) -> set[str]:
        """The notifications that have come since the last call."""
        try:
            return set(os.read(self._fd, READ_BYTES).decode(errors="replace").splitlines())
        except BlockingIOError:
            return set()

    def close(self) -> None:
        os.close(self._fd)


def notify(folder: str | None, queue: str) -> None:
    for node in _recent_nodes(folder, time.monotonic() // LISTING_SECONDS):
        with suppress(OSError):
            fd = _open_to_write(f"{folder}/{node}")
            try:
                os.write(fd, f"{queue}\n".encode())
            finally:
                os.close(fd)


def dead_nodes(folder: str | None) -> list[str]:
    dead = []
    for node in _nodes(folder):
        try:
            os.close(_open_to_write(f"{folder}/{node}"))
        except OSError as error:
            if error.errno == errno.ENXIO:
                dead.append(node)
    return dead


def remove_abandoned(folder: str | None) -> None:
    """Remove the FIFOs of nodes that have long been dead, and that no database seems to know."""
    for node in dead_nodes(folder):
        with suppress(OSError):
            if os.stat(f"{folder}/{node}").st_mtime < time.time() - ABANDONED_SECONDS:
                os.unlink(f"{folder}/{node}")


def _open_to_write(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)


@lru_cache(maxsize=1)
def _recent_nodes(folder: str | None, period: float) -> list[str]:
    return _nodes(folder)


def _nodes(folder: str | None) -> list[str]:
    nodes = []
    with suppress(OSError):
        for name in os.listdir(folder) if folder else ():
            with suppress(OSError):
                if name[0] != "." and stat.S_ISFIFO(os.lstat(f"{folder}/{name}").st_mode):
                    nodes.append(name)
    return nodes

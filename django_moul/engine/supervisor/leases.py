"""Renewing the leases of this supervisor's nodes.

The supervisor renews them, not the nodes, so a handler that holds the GIL is not taken for dead.
The statements run on a thread that does nothing else, so none of the project's code can delay one.

On SQLite a long write by anyone keeps a supervisor from renewing. But every rescuer is on the same
host, so a file can stand in for the row. Its modification time is the end of the lease.
"""

import logging
import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from django_moul import runtime
from django_moul.core import nodes
from django_moul.core.threads import DatabaseThread
from django_moul.engine.supervisor.process import NodeProcess
from django_moul.timing import timing

logger = logging.getLogger("django_moul")


class Heartbeat:
    def __init__(self, processes: Mapping[str, NodeProcess]) -> None:
        self.thread = DatabaseThread("moul-heartbeat")
        self._processes = processes
        self._renewed_at = time.monotonic()
        # After an outage, other supervisors need time to renew before we may judge their nodes.
        self.judge_from = 0.0

    @property
    def is_cut_off(self) -> bool:
        return time.monotonic() - self._renewed_at > timing().cut_off_after

    async def register(self, process: NodeProcess) -> None:
        """Give a new node its row and its first lease."""
        began = time.monotonic()
        register = partial(
            nodes.register,
            node=process.name,
            host=socket.gethostname(),
            concurrency=process.config.concurrency,
            queues=dict(process.config.queues),
        )
        await self.thread.call(register)
        process.shared.lease_ends = began + timing().lease

    async def renew(self) -> None:
        # A lease counts from before the statement, so a node's own view of it ends first.
        began = time.monotonic()
        leased = [process for process in self._processes.values() if process.shared.lease_ends]
        troubles = {process.name: _trouble(process) for process in leased if process.has_worked}
        names = [process.name for process in leased]
        revoked = await self.thread.call(partial(nodes.renew, names=names, troubles=troubles))
        if self.is_cut_off:
            self.judge_from = time.monotonic() + timing().lease
        self._renewed_at = time.monotonic()
        for process in leased:
            if process.name in revoked:
                process.kill("its lease lapsed", is_blameless=True)
            else:
                process.shared.lease_ends = max(process.shared.lease_ends, began + timing().lease)
        await runtime.sleep(timing().renew_every)

    def replace_if_stalled(self, process: NodeProcess) -> None:
        """A new node helps only if the database answers us, and has for a while."""
        shared = process.shared
        if shared.is_leaving or not process.has_worked or self.is_cut_off:
            return
        stalled_for = time.monotonic() - max(shared.progress_at, self.judge_from)
        if stalled_for > timing().replace_after:
            reason = "it can neither claim jobs nor record them"
            logger.error("Replacing node %s: %s.", process.name, reason)
            shared.is_leaving = True


def _trouble(process: NodeProcess) -> str | None:
    is_stalled = time.monotonic() > process.shared.progress_at + timing().stalled_after
    return nodes.STALLED if is_stalled or process.shared.is_hindered else None


def extend_by_file(process: NodeProcess, folder: str | None) -> None:
    """A lease that has ended is not revived, since a rescuer may have acted on it already."""
    now = time.monotonic()
    if folder is None or now >= process.shared.lease_ends:
        return
    ends = time.time() + timing().lease
    with suppress(OSError):
        _lease_file(folder, process.name).open("a").close()
        os.utime(_lease_file(folder, process.name), (ends, ends))
        process.shared.lease_ends = now + timing().lease


def file_lease_ends(folder: str | None, node: str) -> float:
    """In seconds since 1970, or 0 if there is no such lease."""
    try:
        return _lease_file(folder, node).stat().st_mtime if folder else 0
    except OSError:
        return 0


def remove_files_of(folder: str | None, node: str) -> None:
    """Remove a node's lease file and its FIFO."""
    if folder:
        for path in Path(folder, node), _lease_file(folder, node):
            with suppress(OSError):
                path.unlink()


def _lease_file(folder: str, node: str) -> Path:
    return Path(folder, f".{node}.lease")

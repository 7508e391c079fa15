"""A node's process, as its supervisor starts, signals and outlives it.

A node is a new interpreter, never a fork. A fork would lose the threads that the project starts
at import, such as a log listener, and is unsafe after a database driver has connected.

Everything here runs on the supervisor's event loop, but for the thread that waits for the exit.
"""

import logging
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from django_moul.core.outcomes import Outcome
from django_moul.db.notify.fifo import FifoListener
from django_moul.engine.processes import IS_POSIX, Child
from django_moul.engine.shared import (
    ENVIRONMENT_KEY,
    Assignment,
    Entry,
    Launch,
    NodeConfig,
    SharedFile,
)
from django_moul.timing import (
    EXIT_SECONDS,
    LAST_CALL_SECONDS,
    LAST_HOOKS_SECONDS,
    START_SECONDS,
    timing,
)

logger = logging.getLogger("django_moul")


@dataclass(frozen=True, kw_only=True)
class ExitReport:
    """What is known of a node that is gone."""

    death: str | None  # How it died. None means that it was stopped, through no fault of its jobs.
    ledger: Mapping[tuple[str, int], Entry] | None = None  # None unless we were its supervisor.
    outcomes: Sequence[Outcome] = ()  # Those that it saved because it could not record them.


class NodeProcess:
    def __init__(self, config: NodeConfig, folder: str | None) -> None:
        self.name = f"{socket.gethostname()[:50]}-{secrets.token_hex(5)}"
        self.config = config
        self._file = SharedFile.create()
        self.shared = self._file.state
        self.shared.grace_ends = float("inf")
        self.shared.stop_by = float("inf")
        self.shared.is_quiet = True
        self.waited_until = 0.0  # When a stop was last held up by one of its unrepeatable jobs.
        self._fifo = FifoListener.create(folder, self.name)
        self._child: Child | None = None
        self._killed_for: str | None = None
        self._is_blameless = False

    def start(self, launch: Launch, on_exit: Callable[[], object]) -> None:
        """`on_exit` is called on another thread."""
        self._file.write_message(Assignment(name=self.name, config=self.config, launch=launch))
        self.shared.heartbeat_at = time.monotonic() + START_SECONDS
        environment = os.environ | {ENVIRONMENT_KEY: str(self._file.file.name)}
        if getattr(sys.stdout, "write_through", False):  # Python was started with -u.
            environment["PYTHONUNBUFFERED"] = "1"
        self._child = Child(launch.command, environment, descriptors=[self._file.file.fileno()])
        process = self._child.process

        def wait() -> None:
            process.wait()
            _kill_group(process.pid)
            with suppress(RuntimeError):  # The supervisor's event loop may have closed.
                on_exit()

        self._waiter = threading.Thread(target=wait, name="moul-wait", daemon=True)
        self._waiter.start()

    @property
    def has_exited(self) -> bool:
        """Also true of a node that was never started."""
        return self._child is None or self._child.process.returncode is not None

    @property
    def has_worked(self) -> bool:
        return self.shared.progress_at > 0

    def kill(self, reason: str, *, is_blameless: bool) -> None:
        """`is_blameless` says that none of the node's jobs can be the cause."""
        if self._child and not self.has_exited:
            if self._killed_for is None:
                self._killed_for = reason
                self._is_blameless = is_blameless
            self._child.process.kill()

    def kill_if_overdue(self) -> None:
        """Do to the node what it should have done itself, but could not."""
        now = time.monotonic()
        shared = self.shared
        # The ledger is asked, not the node, since a handler may be holding the GIL.
        if now > shared.grace_ends and self._file.ledger.has_unrepeatable_job():
            self.waited_until = now
        leave_at = min(shared.stop_by, max(shared.grace_ends, self.waited_until))
        if now > leave_at + LAST_CALL_SECONDS + LAST_HOOKS_SECONDS:
            self.kill("it did not stop", is_blameless=True)
        elif shared.ended_at:
            if now > shared.ended_at + EXIT_SECONDS:
                logger.warning("Killing node %s: an exit hook or a thread holds it up.", self.name)
                self.kill("it did not exit", is_blameless=True)
        elif now > shared.lease_ends - timing().kill_margin and not shared.is_quiet:
            self.kill("its lease was ending", is_blameless=True)
        elif now > shared.heartbeat_at + timing().hung_after:
            self.kill("its event loop was blocked for ten leases", is_blameless=False)

    def exit_report(self) -> ExitReport:
        """What can be known of the node, once it has exited."""
        if self._child is None:
            return ExitReport(death=None, ledger={})
        self._waiter.join()  # Its subprocesses must be gone too before its jobs run again.
        ledger = self._file.ledger.read()
        if self.shared.ended_at:
            return ExitReport(death=None, ledger=ledger, outcomes=self._file.read_message())
        if self._is_blameless:
            return ExitReport(death=None, ledger=ledger)
        death = self._killed_for or _describe(self._child.process.returncode)
        return ExitReport(death=death, ledger=ledger)

    def close(self) -> None:
        self._file.file.close()
        if self._fifo:
            self._fifo.close()
        if self._child:
            self._child.close()


def _kill_group(pid: int) -> None:
    """End the subprocesses that a node has left."""
    if IS_POSIX:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def _describe(exit_code: int) -> str:
    with suppress(ValueError):
        return f"killed by {signal.Signals(-exit_code).name}"
    return f"exit code {exit_code}"

"""Watching a node from its own event loop, for the reasons that it must make way or leave."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil

from django_moul import conf, runtime
from django_moul.core import callbacks
from django_moul.engine.attempt.attempt import Attempt
from django_moul.engine.connections.waiting import has_descriptors
from django_moul.engine.node.dispatcher import Dispatcher
from django_moul.engine.node.slots import Slots
from django_moul.engine.shared import Assignment, SharedState, is_repeatable
from django_moul.timing import timing

logger = logging.getLogger("django_moul")
jobs_logger = logging.getLogger("django_moul.jobs")

BRISK_SECONDS = 0.02  # Between checks, when something is expected to change soon.
MAX_NAMED = 100  # Jobs that one log line names.


class Monitor:
    def __init__(
        self, assignment: Assignment, shared: SharedState, slots: Slots, dispatcher: Dispatcher
    ) -> None:
        self._name = assignment.name
        self._config = assignment.config
        self._shared = shared
        self._slots = slots
        self._dispatcher = dispatcher
        self._has_announced_stop = False
        self._checked = runtime.Cond()
        self.check_now = runtime.Cond()
        self.must_leave_now = False

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition, unless there is no time left for anything."""
        while not (condition() or self.must_leave_now):
            await self._checked.wait()

    async def check(self) -> None:
        self._shared.heartbeat_at = time.monotonic()
        self._check_lease()
        self._check_handlers()
        self._check_limits()
        self._follow_stop()
        self._checked.broadcast()
        is_brisk = self._shared.is_leaving or self._config.max_jobs
        pause = BRISK_SECONDS if is_brisk else timing().check_every
        await runtime.with_timeout_opt(pause, self.check_now.wait)

    def _check_lease(self) -> None:
        is_ending = self._dispatcher.lease_is_ending
        if is_ending:
            self._slots.interrupt_all()
        self._shared.is_quiet = is_ending and not self._slots.running
        is_nearly_over = time.monotonic() > self._shared.lease_ends - timing().exit_margin
        if is_nearly_over and self._slots.running:
            self._shared.is_leaving = True
            self.must_leave_now = True

    def _check_handlers(self) -> None:
        """A thread cannot be killed, so a handler that ignores a stop ends with its process."""
        for attempt in self._slots.running.copy():
            if attempt.is_stuck:
                reason = f"{attempt.worker} {attempt.id} will not stop"
                callbacks.about(attempt.worker, partial(self._retire, reason, jobs_logger.error))
                if self._may_hold_locks_for_ever(attempt):
                    # It may hold up anyone, the node's other jobs too, so they cannot go on.
                    grace_ends = time.monotonic() + conf.settings().shutdown_grace
                    self._shared.stop(grace_ends, waits_for_unrepeatable=False)
        if callbacks.are_blocked_for(timing().lease):
            self._retire("a signal receiver or a log handler has been blocked for a lease")
        if self._shared.is_hindered and not has_descriptors():
            self._retire("its handlers have used up its file descriptors")

    def _may_hold_locks_for_ever(self, attempt: Attempt) -> bool:
        """A handler that has only outlasted a stop's grace time shows no sign of hanging."""
        told_to_end_at = min(attempt.deadline, attempt.interrupted_at)
        is_hanging = told_to_end_at < self._shared.grace_ends
        return is_hanging and bool(self._slots.orm_threads.in_transaction(attempt))

    def _check_limits(self) -> None:
        fetcher = self._dispatcher.fetcher
        if fetcher.allowance <= 0 and not self._slots.waiting:
            self._retire(f"it has run {self._config.max_jobs} jobs", logger.info)
        # A node that has run nothing is as small as its replacement would be.
        megabytes = self._config.max_memory_mb
        if megabytes and fetcher.claimed_count:
            with suppress(OSError):
                if psutil.Process().memory_info().rss > megabytes * 2**20:
                    self._retire(f"it has outgrown {megabytes} MB", logger.info)

    def _retire(self, reason: str, log: Callable[..., None] = logger.error) -> None:
        """Claim no more. The supervisor sees that, and starts a replacement."""
        if not self._shared.is_leaving:
            log("Replacing node %s: %s.", self._name, reason)
            self._shared.is_leaving = True
            self._dispatcher.poller.wake()

    def _follow_stop(self) -> None:
        if self._shared.grace_ends == float("inf"):
            return
        if not self._has_announced_stop:
            self._has_announced_stop = True
            self._dispatcher.poller.wake()
            self._name_unrepeatable_jobs()
        if time.monotonic() >= self._shared.grace_ends:
            for attempt in self._slots.running.copy():
                if is_repeatable(attempt.claim):
                    self._slots.interrupt(attempt)

    def _name_unrepeatable_jobs(self) -> None:
        """Whoever waits for the stop, or is about to force it, should know what is at stake."""
        running = self._slots.running.copy()
        names = [f"{a.worker} {a.id}" for a in running if not is_repeatable(a.claim)]
        if not names:
            return
        seconds_left = max(0, self._shared.stop_by - time.monotonic())
        if seconds_left == float("inf"):
            consequence = "the stop waits for them, and a second signal would discard them"
        else:
            consequence = f"each is discarded unless it ends in {seconds_left:.0f} s"
        logger.warning(
            "These jobs cannot be repeated, so %s: %s",
            consequence,
            ", ".join(names[:MAX_NAMED]),
            extra={"never_merge": True},
        )

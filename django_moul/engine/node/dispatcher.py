"""A node's one conversation with the database: record outcomes and claim jobs, together.

Doing both in one transaction halves the commits, and never waits to fill a batch: whatever has
finished since the last transaction goes in the next.

All of this runs on the dispatcher's thread. It meets the slots only through their two queues.
"""

import math
import time
from contextlib import suppress

from django.db import Error

from django_moul.core import callbacks
from django_moul.core.outcomes import Claim
from django_moul.core.rules import Among
from django_moul.core.threads import log_failure
from django_moul.db import Database
from django_moul.db.notify.fifo import FifoListener
from django_moul.engine.attempt.attempt import Surroundings
from django_moul.engine.attempt.batch import attempt_at
from django_moul.engine.connections.waiting import can_serve_handlers
from django_moul.engine.cycle import LOCKED_SECONDS, Cycle
from django_moul.engine.node.fetcher import MAX_CLAIM, Fetcher
from django_moul.engine.node.known_workers import KnownWorkers, NotLookedFor
from django_moul.engine.node.poller import Poller
from django_moul.engine.node.prefetch import HORIZON_SECONDS, MAX_WAIT_SECONDS
from django_moul.engine.node.recorder import Recorder
from django_moul.engine.node.slots import Slots
from django_moul.engine.shared import NodeConfig, SharedState
from django_moul.timing import timing

CYCLE_SECONDS = 3  # Between returns to the event loop, and between saves of the totals.
BURST_WAIT_SECONDS = 2  # A burst waits this long for a rate limit to let more jobs through.
GLANCE_SECONDS = 0.005  # Between looks at something that will not wake us when it changes.
PUT_OFF_SECONDS = 0.005  # About as long as another node keeps the locks of its keys.
LONG_BACKLOG = 100  # Only quick jobs are ever claimed this far ahead.


class Dispatcher:
    def __init__(
        self,
        node: str,
        config: NodeConfig,
        shared: SharedState,
        fifo: FifoListener | None,
        slots: Slots,
        surroundings: Surroundings,
    ) -> None:
        self._config = config
        self._shared = shared
        self._slots = slots
        self._surroundings = surroundings
        self._workers = KnownWorkers(node)
        among = Among.SUSPECTS if config.runs_suspects else Among.OTHERS
        self._cycle = Cycle(node, self._workers, config.queues, among)
        self.poller = Poller(fifo, config, self._cycle)
        self.fetcher = Fetcher(config, self._cycle, slots.crowding)
        self.recorder = Recorder(node, self._cycle, slots, self.fetcher.prefetch)
        self.is_finished = False
        self._has_failed = False
        self._strays_until = 0.0
        slots.on_idle = self.poller.wake

    def run_cycle(self, db: Database) -> None:
        """Work for a few seconds. After an error, the next cycle takes up where this one was."""
        if self._has_failed:
            self._recover(db)
        self._has_failed = True  # Until we reach the end.
        if time.monotonic() < self._strays_until:
            self.recorder.return_strays(db)
        until = time.monotonic() + CYCLE_SECONDS
        while time.monotonic() < until and not self._is_spent():
            self.poller.expect_wake()
            self.poller.wait(db, self._patience())
            if time.monotonic() >= self.poller.poll_at:
                self._poll(db)
            self.fetcher.lend(self._shared.loans)
            with suppress(NotLookedFor):
                self._record_and_claim(db)
            self._workers.look_for_missing()
            self._cycle.prepare()
            self._shared.progress_at = time.monotonic()
        is_spent = self._is_spent()
        self.recorder.save_totals(db, wait=is_spent)
        self.is_finished = is_spent
        self._has_failed = False

    def _record_and_claim(self, db: Database) -> None:
        self._collect()
        if not (self.recorder.has_work or self._cycle.is_due or self._can_claim()):
            self._slots.occupy()
            return
        self._shared.is_hindered = not can_serve_handlers()
        db.yield_write_lock()
        is_due = self._cycle.is_due
        claims_apart = is_due and not db.can_claim_changed_jobs
        with self._cycle.transaction(db):
            self._collect()  # More may have finished while we waited for the lock.
            self._slots.occupy()
            if not self.recorder.record(db):
                self.poller.poll_within(LOCKED_SECONDS)  # A poll tries them again.
            if is_due:
                self._cycle.release_due(db)
            claimed = self.fetcher.claim(db) if self._may_claim() and not claims_apart else []
        if claims_apart and self._can_claim():
            with self._cycle.transaction(db):
                claimed = self.fetcher.claim(db)
        self._start(claimed)
        if self._cycle.was_put_off:
            self.poller.poll_within(PUT_OFF_SECONDS)

    def _collect(self) -> None:
        """Take the finished jobs, and give up those that have waited too long for a slot."""
        slots = self._slots
        if slots.waiting:
            claimed_by = time.monotonic() - MAX_WAIT_SECONDS if self._may_start() else math.inf
            with suppress(IndexError):  # A slot may take the last one first.
                while slots.waiting[0].claimed_at < claimed_by:
                    slots.hand_back()
        finished = [slots.finished.popleft() for _ in range(len(slots.finished))]
        self.recorder.finished += finished
        self.fetcher.note_finished([attempt.claim for attempt in finished])
        slots.crowding.review([attempt.outcome.ran for attempt in finished if attempt.outcome])

    def _start(self, claimed: list[Claim]) -> None:
        workers = self._workers
        attempts = [attempt_at(job, workers[job.worker], self._surroundings) for job in claimed]
        self.recorder.hold(attempts)
        self.fetcher.note_committed(claimed)
        if not self._may_start():  # The commit was slow, and the lease may have ended meanwhile.
            for attempt in attempts:
                self._slots.decline(attempt)
            return
        self._slots.waiting.extend(attempts)
        # Hundreds of quick jobs would keep the GIL from us until they were done. Left until just
        # before our next long statement, they run while the database does.
        is_many = len(attempts) >= self._config.concurrency + LONG_BACKLOG
        if not (is_many and self._slots.finished):
            self._slots.occupy()

    def _poll(self, db: Database) -> None:
        self._workers.refresh()
        self.poller.poll(db)
        if not self._shared.progress_at:  # It has started well, even if its first job kills it.
            self._shared.progress_at = time.monotonic()
        db.maintain()
        self.recorder.follow_running(db)
        self.recorder.retry_set_aside(db)
        if self._shared.is_hindered:
            self._shared.is_hindered = not can_serve_handlers()
        if self._config.burst and self._is_idle() and not self._expects_more(db):
            self._shared.is_done = True
            self._shared.is_leaving = True

    def _recover(self, db: Database) -> None:
        """One part of the last transaction may fail every time, so each is now tried alone."""
        self._collect()
        self.recorder.record_separately(db)
        # The server may finish a commit long after we lost the connection, so we look repeatedly.
        self._strays_until = time.monotonic() + timing().idle_session + 2 * CYCLE_SECONDS
        try:
            with suppress(NotLookedFor), self._cycle.transaction(db):
                self._cycle.release_due(db)
        except Exception as error:
            log_failure(error)
            with suppress(Error):
                db.connection.close()
            self._cycle.ignore_due_times(CYCLE_SECONDS)
            self.poller.poll_at = 0

    # What the dispatcher may do, and how long it may sleep.

    @property
    def lease_is_ending(self) -> bool:
        return time.monotonic() > self._shared.lease_ends - timing().interrupt_margin

    def _may_start(self) -> bool:
        return not (self._shared.is_leaving or self._shared.is_hindered or self.lease_is_ending)

    def _may_claim(self) -> bool:
        has_cells = len(self.recorder.free_cells) >= MAX_CLAIM
        return self._may_start() and has_cells and not callbacks.are_behind()

    def _can_claim(self) -> bool:
        return self.fetcher.has_capacity() and self._may_claim()

    def _is_idle(self) -> bool:
        return not (self.recorder.held or self._cycle.ready)

    def _is_spent(self) -> bool:
        return self._shared.is_leaving and not self.recorder.held

    def _expects_more(self, db: Database) -> bool:
        """Whether a burst that has nothing to claim should stay."""
        if self._config.runs_suspects:
            return False
        next_due = self._cycle.next_due
        now = time.time()
        if next_due.job <= now or next_due.recheck <= now + BURST_WAIT_SECONDS:
            return True
        return self.poller.has_seen_suspects

    def _patience(self) -> float:
        """The seconds that may pass before the next transaction, unless something wakes us."""
        slots = self._slots
        if len(slots.finished) < len(slots.waiting) < LONG_BACKLOG:
            # They have work, and we would take the GIL from them.
            return HORIZON_SECONDS / 2
        if slots.finished or self.recorder.finished or self._can_claim() or self._is_spent():
            return 0
        if self._config.burst and self._is_idle() and not self.poller.has_seen_suspects:
            self.poller.poll_within(GLANCE_SECONDS)
        must_look_again = slots.waiting or slots.crowding.resting or self.recorder.starting
        if must_look_again or callbacks.are_behind():
            return GLANCE_SECONDS
        return math.inf

"""The jobs that a node holds, from their claims until their outcomes are committed.

Only the dispatcher's thread changes a Recorder. Other threads may copy `held`.
"""

import time

from django_moul.core import logs, nodes
from django_moul.core.outcomes import Ending, Outcome, for_each_job, members
from django_moul.core.record import record_progress, record_unlocked
from django_moul.core.refusals import record_separately
from django_moul.core.totals import Totals
from django_moul.db import Database
from django_moul.engine.attempt.attempt import Attempt
from django_moul.engine.cycle import Cycle
from django_moul.engine.node.prefetch import Prefetch
from django_moul.engine.node.slots import Slots
from django_moul.engine.throttle import CompletionLog

FOLLOW_AFTER_SECONDS = 0.005  # A job that has run for less is not worth a query.
START_MARGIN_SECONDS = 0.005  # From a slot taking a job to its handler's first line.


class Recorder:
    def __init__(self, node: str, cycle: Cycle, slots: Slots, prefetch: Prefetch) -> None:
        self._node = node
        self._cycle = cycle
        self._slots = slots
        self._prefetch = prefetch
        self._totals = Totals()
        self._completion_log = CompletionLog()
        self.free_cells = list(slots.ledger.cells)
        self.held: set[Attempt] = set()
        self.finished: list[Attempt] = []  # They are kept through any outage of the database.
        self.starting: list[Attempt] = []  # A rule has yet to hear that they have begun.
        self._set_aside: list[Attempt] = []  # Finished, but locked by someone or refused.

    def hold(self, attempts: list[Attempt]) -> None:
        now = time.monotonic()
        for attempt in attempts:
            attempt.claimed_at = now
            attempt.cell = self.free_cells.pop()
        self.held.update(attempts)
        self.starting += [a for a in attempts if a.claim.reports_start]

    @property
    def has_work(self) -> bool:
        return bool(self.finished or self._all_have_started)

    def record(self, db: Database) -> bool:
        """Record the finished jobs in the caller's transaction. False if some were locked."""
        if self._all_have_started:
            claims = [attempt.claim for attempt in self.starting]
            self._cycle.note_started(db, claims, by=db.clock() + START_MARGIN_SECONDS)
            db.afterwards(self.starting.clear)
        busy = record_unlocked(db, _outcomes(self.finished))
        db.afterwards(lambda: self._let_go_except(busy))
        return not busy

    def record_separately(self, db: Database) -> None:
        """Record each finished job that can be, in as many transactions as that takes."""
        self.finished += self._set_aside
        self._set_aside = []
        left = record_separately(db, _outcomes(self.finished))
        self._let_go_except({outcome.claim.id for outcome in left})

    def retry_set_aside(self, db: Database) -> None:
        if self._set_aside:
            self.record_separately(db)

    def return_strays(self, db: Database) -> None:
        """A commit can succeed and still raise, which leaves us jobs that we never heard of."""
        known = {attempt.claim.token for attempt in self.held}
        strays = [job for job in nodes.claims(db, self._node) if job.token not in known]
        record_separately(db, [Outcome(job, Ending.UNSTARTED) for job in strays])

    def follow_running(self, db: Database) -> None:
        """Pass cancellations to handlers, and their progress and log lines to the database."""
        started_by = time.monotonic() - FOLLOW_AFTER_SECONDS
        slow = [a for a in self._slots.running.copy() if 0 < a.started < started_by]
        if not slow:
            return
        wanted = nodes.still_wanted(db, members([attempt.claim for attempt in slow]))
        for attempt in slow:
            if not _is_wanted(attempt, wanted) and not attempt.is_committing:
                self._slots.interrupt(attempt)
        reports = {a: a.reported for a in slow if a.reported != a.stored_progress}
        # A report counts as stored beforehand, so one that the database refuses is not sent again.
        for attempt, report in reports.items():
            attempt.stored_progress = report
        if reports:
            with db.transaction():
                record_progress(db, [(a.claim, a.progress_json) for a in reports])
        _save_logs(db, slow)

    def save_totals(self, db: Database, *, wait: bool) -> None:
        self._completion_log.flush()
        if self._totals.unsaved:
            with db.transaction():
                self._totals.save(db, wait=wait)

    @property
    def _all_have_started(self) -> bool:
        return bool(self.starting) and all(a.started or a.outcome for a in self.starting)

    def _let_go_except(self, unrecorded: set[str]) -> None:
        """Set aside the finished attempts at these jobs, and let go of the others."""
        attempts, self.finished = self.finished, []
        if unrecorded:
            left = [a for a in attempts if any(job.id in unrecorded for job in members([a.claim]))]
            self._set_aside += left
            attempts = list(set(attempts).difference(left))
        outcomes = _outcomes(attempts)
        self.held.difference_update(attempts)
        self.free_cells += [attempt.cell for attempt in attempts]
        self._prefetch.note_outcomes(outcomes)
        self._cycle.note_outcomes(outcomes)
        self._totals.add(outcomes)
        self._completion_log.note(outcomes)


def _save_logs(db: Database, running: list[Attempt]) -> None:
    # An atomic job has SQLite's write lock until it ends, so its lines go with its outcome.
    buffers = [
        (attempt.claim, attempt.log)
        for attempt in running
        if attempt.log
        and attempt.log.unsaved()
        and not (db.has_one_writer and attempt.handler and attempt.handler.atomic)
    ]
    if buffers:
        with db.transaction():
            # They are taken once we have the lock, and not put back: a refusal would only recur.
            logs.save(db, [(claim, buffer.take()) for claim, buffer in buffers])


def _is_wanted(attempt: Attempt, wanted: set[tuple[str, int]]) -> bool:
    """In a batch, one job's cancel does not stop the others, unless they are to commit together."""
    each = [(job.id, job.token) in wanted for job in members([attempt.claim])]
    return all(each) if attempt.handler and attempt.handler.atomic else any(each)


def _outcomes(attempts: list[Attempt]) -> list[Outcome]:
    return for_each_job([attempt.outcome for attempt in attempts if attempt.outcome])

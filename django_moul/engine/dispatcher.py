"""A node's one conversation with the database: record outcomes and claim jobs, together."""

import math
import time
from contextlib import suppress

from django_moul import conf, wake
from django_moul.engine.attempt import Attempt
from django_moul.engine.intake import Intake, Unseen
from django_moul.engine.journal import Journal
from django_moul.engine.lookout import Lookout
from django_moul.engine.pace import HORIZON, MANY, PATIENCE
from django_moul.engine.plan import Plan, Vitals
from django_moul.engine.slots import Slots
from django_moul.jobs import registry
from django_moul.store import due, gates, nodes, running
from django_moul.store.databases import Database
from django_moul.store.outcomes import Claim, Ending, Outcome
from django_moul.store.settle import settle, split_by_lock
from django_moul.store.totals import Totals

SHIFT = 3  # Seconds between returns to the event loop, and between saves of the totals.
LEASE_MARGIN = 0.2  # A node starts nothing, and stops its handlers, in this last part of a lease.
BURST_WAIT = 2  # A burst waits this long for a rate limit to let more jobs through.


class Dispatcher:
    def __init__(
        self, node: str, plan: Plan, vitals: Vitals, bell: wake.Bell, slots: Slots
    ) -> None:
        self.node, self.plan, self.vitals, self.slots = node, plan, vitals, slots
        self.lookout = Lookout(bell, plan.queues)
        self.intake = Intake(node, plan, self.lookout)
        self.totals, self.journal = Totals(), Journal()
        self.held: dict[str, Attempt] = {}
        self.outcomes: list[Outcome] = []  # Kept until they are committed, through any outage.
        self.blocked: list[Outcome] = []  # Their jobs are locked by someone's open transaction.
        self.is_wary = False  # The last exchange failed, perhaps waiting for such a job.
        self.rated: list[Attempt] = []  # Their starts are yet to be counted against a rate.
        self.is_finished = False
        slots.on_idle = self.lookout.nudge

    def shift(self, db: Database) -> None:
        """Work for a few seconds. After an error, the next shift takes up where this one was."""
        self._return_strays(db)
        until = time.monotonic() + SHIFT
        while time.monotonic() < until and not self._is_spent():
            self.lookout.wait(db, self._patience)
            if time.monotonic() >= self.lookout.look_at:
                self._look(db)
            try:
                self._exchange(db)
            except Unseen as unseen:
                self.intake.workers[unseen.args[0]] = registry.find(unseen.args[0])
        is_spent = self._is_spent()
        self.journal.flush()
        if self.totals.unsaved:
            with db.transaction():
                self.totals.save(db)
        self.is_finished = is_spent

    @property
    def lease_is_ending(self) -> bool:
        return time.monotonic() > self.vitals.lease_ends - conf.settings().lease * LEASE_MARGIN

    def _may_start(self) -> bool:
        return not (self.vitals.is_leaving or self.vitals.is_done or self.lease_is_ending)

    def _can_claim(self) -> bool:
        return self.intake.has_room() and self._may_start()

    def _is_spent(self) -> bool:
        return (self.vitals.is_leaving or self.vitals.is_done) and not self.held

    def _patience(self) -> float:
        if len(self.slots.finished) < len(self.slots.waiting) < MANY:
            return HORIZON / 2  # The slots have work, and each exchange takes the GIL from them.
        if self.slots.finished or self.outcomes or self._can_claim() or self._is_spent():
            return 0
        if self.plan.burst and not (self.held or self.lookout.ready):
            self.lookout.look_at = min(self.lookout.look_at, time.monotonic() + HORIZON)
        return HORIZON if self.slots.waiting or self.rated else math.inf

    def _look(self, db: Database) -> None:
        self.lookout.look(db)
        db.maintain()
        self._follow_running(db)
        if self.blocked:
            self.outcomes, self.blocked, self.is_wary = self.outcomes + self.blocked, [], True
        outlook, now = self.lookout.outlook, time.time()
        is_due = outlook.job <= now or outlook.recheck <= now + BURST_WAIT
        if self.plan.burst and not (self.held or self.lookout.ready or is_due):
            self.vitals.is_done = True

    def _follow_running(self, db: Database) -> None:
        """Pass cancellations to handlers, and their progress to the database."""
        long_ago = time.monotonic() - HORIZON
        slow = [a for a in self.slots.running.copy() if 0 < a.started < long_ago]
        for job_id in nodes.withdrawn(db, [a.claim for a in slow]) if slow else ():
            if not (attempt := self.held[job_id]).is_committing:
                self.slots.interrupt(attempt)
        if changed := {a: a.reported for a in slow if a.reported != a.stored_progress}:
            with db.transaction():
                running.record_progress(db, [(a.claim, a.progress_json) for a in changed])
            for attempt, report in changed.items():
                attempt.stored_progress = report

    def _exchange(self, db: Database) -> None:
        self._collect()
        outlook, now = self.lookout.outlook, time.time()
        is_due = min(outlook.job, outlook.recheck) <= now
        rates_can_start = self.rated and all(a.started or a.outcome for a in self.rated)
        if not (self.outcomes or is_due or rates_can_start or self._can_claim()):
            return
        db.give_way()
        claimed: list[Claim] = []
        was_wary, self.is_wary = self.is_wary, True
        with db.transaction():
            if rates_can_start:
                gates.note_started(db, [attempt.claim for attempt in self.rated])
                db.afterwards(self.rated.clear)
            db.afterwards(lambda: self._start(claimed))  # Before any signal's receivers.
            self._collect()
            self.slots.occupy()
            if was_wary:
                self.outcomes, blocked = split_by_lock(db, self.outcomes)
                self.blocked += blocked
            settle(db, self.outcomes)
            if is_due:
                self._release(db, now)
            if self._may_start():
                claimed = self.intake.claim(db)

    def _collect(self) -> None:
        """Take the outcomes of finished jobs, and of those that have waited too long to start."""
        if self.slots.waiting:
            since = time.monotonic() - PATIENCE if self._may_start() else math.inf
            with suppress(IndexError):
                while self.slots.waiting[0].claimed_at < since:
                    self.slots.hand_back()
        for _ in range(len(self.slots.finished)):
            outcome = self.slots.finished.popleft().outcome
            assert outcome
            self.outcomes.append(outcome)
            self.intake.unfinished[outcome.claim.queue] -= 1

    def _release(self, db: Database, now: float) -> None:
        """Make available what has fallen due."""
        outlook = self.lookout.outlook
        if outlook.recheck <= now:
            due.recheck(db, self.intake.workers)
            self.lookout.look_at = 0
        if outlook.job <= now:
            if due.stage(db):
                self.lookout.look_at = 0
            else:  # Someone has them locked, maybe for long.
                self.lookout.outlook = outlook._replace(job=now + PATIENCE)

    def _start(self, claimed: list[Claim]) -> None:
        """The transaction has committed."""
        settled, self.outcomes, self.is_wary = self.outcomes, [], False
        for outcome in settled:
            self.held.pop(outcome.claim.id, None)
        now, workers = time.monotonic(), self.intake.workers
        attempts = [Attempt(job, workers[job.worker], now) for job in claimed]
        self.held.update({attempt.claim.id: attempt for attempt in attempts})
        if self._may_start():
            self.slots.waiting.extend(attempts)
            # Hundreds of tiny jobs would keep the GIL from us until they were done. Started just
            # before the next long statement, they run while the database does.
            if len(attempts) < self.plan.concurrency + MANY or not self.slots.finished:
                self.slots.occupy()
        else:  # The commit was slow, and the lease may have lapsed meanwhile.
            for attempt in attempts:
                self.slots.decline(attempt)
        self.rated += [a for a in attempts if a.claim.limit and a.claim.limit.rate]
        self.intake.took(claimed)
        self.intake.pace.note_outcomes(settled)
        self.totals.add(settled)
        self.journal.note(settled)

    def _return_strays(self, db: Database) -> None:
        """A commit can succeed and still raise, which leaves us jobs that we never heard of."""
        known = {attempt.claim.token for attempt in self.held.values()}
        if strays := [job for job in nodes.claims(db, self.node) if job.token not in known]:
            with db.transaction():
                settle(db, [Outcome(job, Ending.UNSTARTED) for job in strays])

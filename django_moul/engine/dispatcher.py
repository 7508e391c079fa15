"""A node's one conversation with the database: record outcomes and claim jobs, together."""

import math
import time
from contextlib import suppress
from functools import partial
from typing import Any

from django_moul import conf, wake
from django_moul.engine.attempt import Attempt
from django_moul.engine.journal import Journal
from django_moul.engine.lookout import Lookout
from django_moul.engine.pace import HORIZON, MOST, PATIENCE, Pace
from django_moul.engine.plan import Plan, Vitals
from django_moul.engine.slots import Slots
from django_moul.jobs import registry
from django_moul.jobs.worker import Worker
from django_moul.store import due, gates, nodes, running
from django_moul.store.claim import claim
from django_moul.store.databases import Database
from django_moul.store.outcomes import Claim, Ending, Outcome
from django_moul.store.settle import settle, split_by_lock
from django_moul.store.totals import Totals

SHIFT = 3  # Seconds between returns to the event loop, and between saves of the totals.
LEASE_MARGIN = 0.2  # A node starts nothing, and stops its handlers, in this last part of a lease.
MANY = 100
BURST_WAIT = 2  # A burst waits this long for a rate limit to let more jobs through.


class _Unseen(Exception):
    pass


class _Workers(dict[str, Worker[..., Any] | None]):
    """Finding a worker may import a module, which must not happen with locks held."""

    def __missing__(self, name: str) -> None:
        raise _Unseen(name)


class Dispatcher:
    def __init__(
        self, node: str, plan: Plan, vitals: Vitals, bell: wake.Bell, slots: Slots
    ) -> None:
        self.node, self.plan, self.vitals, self.slots = node, plan, vitals, slots
        self.lookout, self.pace = Lookout(bell, plan.queues), Pace(plan.concurrency)
        self.caps = {queue: cap for queue, cap in plan.queues.items() if cap}
        self.workers = _Workers(registry.workers)
        self.totals, self.journal = Totals(), Journal()
        self.held: dict[str, Attempt] = {}
        self.outcomes: list[Outcome] = []  # Kept until they are committed, through any outage.
        self.blocked: list[Outcome] = []  # Their jobs are locked by someone's open transaction.
        self.is_wary = False  # The last exchange failed, perhaps waiting for such a job.
        self.rated: list[Attempt] = []  # Their starts are yet to be counted against a rate.
        self.allowance = plan.max_jobs or math.inf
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
            except _Unseen as unseen:
                self.workers[unseen.args[0]] = registry.find(unseen.args[0])
        is_spent = self._is_spent()
        self.journal.flush()
        if self.totals.unsaved:
            with db.transaction():
                self.totals.save(db)
        self.is_finished = is_spent

    @property
    def lease_is_ending(self) -> bool:
        return time.monotonic() > self.vitals.lease_ends - conf.settings().lease * LEASE_MARGIN

    @property
    def may_start(self) -> bool:
        return not (self.vitals.is_leaving or self.vitals.is_done or self.lease_is_ending)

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
        self.is_wary |= bool(self.blocked)
        self.outcomes, self.blocked = self.outcomes + self.blocked, []
        db.maintain()
        self._follow_running(db)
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
                db.afterwards(self.rated.clear)
            db.afterwards(partial(self._start, claimed))
            self._collect()
            self.slots.occupy()
            if was_wary:
                self.outcomes, blocked = split_by_lock(db, self.outcomes)
                self.blocked += blocked
            settle(db, self.outcomes)
            if rates_can_start:
                gates.note_started(db, [attempt.claim for attempt in self.rated])
            if is_due:
                self._release(db, now)
            self._claim(db, claimed)

    def _release(self, db: Database, now: float) -> None:
        """Make available what has fallen due."""
        outlook = self.lookout.outlook
        if outlook.recheck <= now:
            due.recheck(db, self.workers)
            self.lookout.look_at = 0
        if outlook.job <= now:
            if due.stage(db):
                self.lookout.look_at = 0
            else:  # Someone has them locked, maybe for long.
                self.lookout.outlook = outlook._replace(job=now + PATIENCE)

    def _collect(self) -> None:
        """Take the outcomes of finished jobs, and of those that have waited too long to start."""
        with suppress(IndexError):
            since = time.monotonic() - PATIENCE if self.may_start else math.inf
            while self.slots.waiting[0].claimed_at < since:
                self.slots.hand_back()
        for _ in range(len(self.slots.finished)):
            outcome = self.slots.finished.popleft().outcome
            assert outcome
            self.outcomes.append(outcome)

    def _claim(self, db: Database, claimed: list[Claim]) -> None:
        """Give each queue its turn, until the node is full."""
        ready, paused = self.lookout.ready, self.lookout.outlook.paused
        for queue in list(ready):
            free, ahead = self._room(queue, claimed)
            if not free + ahead:
                if queue in self.caps and self._share(queue, claimed) > 0:
                    self.pace.note_claim(needs_slot=True)  # Or no slot would ever come free.
                    return
                continue
            if len(ready) > 1 and not ahead:
                free = math.ceil(free / len(ready))
            took = claim(db, self.node, queue, free, ahead, self.workers, paused.get(queue, set()))
            claimed += took.jobs
            self.pace.note_claim(took.needs_slot)
            if took.needs_slot and not took.jobs:
                return  # It keeps its turn, or others would claim ahead of it for ever.
            del ready[queue]
            if not took.is_empty:
                ready[queue] = None

    def _can_claim(self) -> bool:
        return any(sum(self._room(queue, [])) for queue in self.lookout.ready)

    def _room(self, queue: str, claimed: list[Claim]) -> tuple[int, int]:
        """How many of a queue's jobs may be claimed now: for free slots, and ahead of them."""
        most = min(self.allowance - len(claimed), MOST // 2) if self.may_start else 0
        free = self.plan.concurrency - len(self.held) + len(self.outcomes) - len(claimed)
        ahead = self.pace.ahead + min(free, 0)
        if queue in self.caps:
            free, ahead = min(free, self._share(queue, claimed)), 0
        free = int(max(0, min(free, most)))
        return free, int(max(0, min(ahead, most - free)))

    def _share(self, queue: str, claimed: list[Claim]) -> int:
        """What is left of a queue's cap."""
        mine = [*claimed, *(attempt.claim for attempt in self.held.values())]
        ended = sum(outcome.claim.queue == queue for outcome in self.outcomes)
        return self.caps[queue] - sum(job.queue == queue for job in mine) + ended

    def _start(self, claimed: list[Claim]) -> None:
        """The transaction has committed."""
        settled, self.outcomes, self.is_wary = self.outcomes, [], False
        for outcome in settled:
            self.held.pop(outcome.claim.id, None)
        now = time.monotonic()
        attempts = [Attempt(job, self.workers[job.worker], now) for job in claimed]
        self.held.update({attempt.claim.id: attempt for attempt in attempts})
        if self.may_start:
            self.slots.waiting.extend(attempts)
            # Hundreds of tiny jobs would keep the GIL from us until they were done. Started just
            # before the next long statement, they run while the database does.
            if len(attempts) < self.plan.concurrency + MANY or not self.slots.finished:
                self.slots.occupy()
        else:  # The commit was slow, and the lease may have lapsed meanwhile.
            for attempt in attempts:
                self.slots.decline(attempt)
        self.allowance -= len(attempts)
        self.rated += [a for a in attempts if a.claim.limit and a.claim.limit.rate]
        self.pace.note_outcomes(settled)
        self.totals.add(settled)
        self.journal.note(settled)

    def _return_strays(self, db: Database) -> None:
        """A commit can succeed and still raise, which leaves us jobs that we never heard of."""
        known = {attempt.claim.token for attempt in self.held.values()}
        if strays := [job for job in nodes.claims(db, self.node) if job.token not in known]:
            with db.transaction():
                settle(db, [Outcome(job, Ending.UNSTARTED) for job in strays])

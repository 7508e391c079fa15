"""What there is to do in the queues, and the steps that do it.

A node's dispatcher and `drain()` both go round these steps: poll, release what is due, claim, and
report back. They differ only in when they take each, and in where the claimed jobs run.

No lock is shared by the whole cluster, and a node waits for none. It takes the jobs, rechecks and
keys that are free, and comes back for the others. So it cannot deadlock with another node, or with
an operator or an enqueuer, in whatever order they lock their jobs.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from math import inf

from django_moul.core import due, transitions
from django_moul.core.claim import Claimed, claim
from django_moul.core.outcomes import Claim, Outcome, new_token
from django_moul.core.rules import Among, Request, Workers
from django_moul.db import CHUNK, Database, notify
from django_moul.db.base import Outbox
from django_moul.engine import features
from django_moul.rules import suspects

LOCKED_SECONDS = 0.05  # The pause before another try at what is due, and locked by someone.


class Cycle:
    def __init__(
        self, node: str, workers: Workers, served: Collection[str] = (), among: Among = Among.ALL
    ) -> None:
        """An empty `served` means every queue."""
        self._node = node
        self.workers = workers
        self._served = served
        self._among = among
        self._rules = [rule(node, workers) for rule in features.RULES]
        self._closed: set[str] = set()
        self.ready: dict[str, None] = {}  # The queues that may have work, in the order to try them.
        self.next_due = due.NextDue()
        self.was_put_off = False  # Since the last poll, a queue was left for a lock on its keys.
        self._ignore_until = 0.0
        # The times up to which this transaction has dealt with all that was due and not locked.
        self._released_until = due.NextDue(0, 0)

    def poll(self, db: Database) -> None:
        probing = [rule for rule in self._rules if rule.probe]
        with db.reading():
            next_due, found = due.poll(db, [rule.probe for rule in probing])
            closed = [rule.closed_queues(db, has) for rule, has in zip(probing, found, strict=True)]
            is_for_suspects = self._among is Among.SUSPECTS
            queues = suspects.waiting(db, self._served) if is_for_suspects else due.queues(db)
        self._expect(next_due)
        self._closed = set().union(*closed)
        self.was_put_off = False
        self.ready = dict.fromkeys(filter(self._serves, self.ready))
        self.add(queues)

    def add(self, queues: Collection[str]) -> None:
        """These queues may have work."""
        self.ready.update(dict.fromkeys(filter(self._serves, queues)))

    def _serves(self, queue: str) -> bool:
        return (not self._served or queue in self._served) and queue not in self._closed

    @property
    def is_due(self) -> bool:
        return min(self.next_due) <= time.time()

    def expect_recheck(self) -> None:
        """One is due now."""
        self._expect(self.next_due._replace(recheck=0))

    def ignore_due_times(self, seconds: float) -> None:
        """For a while, look only for jobs that are available already."""
        self._ignore_until = time.monotonic() + seconds
        self.next_due = due.NextDue()

    def _expect(self, next_due: due.NextDue) -> None:
        if time.monotonic() >= self._ignore_until:
            self.next_due = next_due

    def prepare(self) -> None:
        """Do what the last claim could not do under its locks. Call this between transactions."""
        for rule in self._rules:
            rule.prepare()

    @contextmanager
    def transaction(self, db: Database) -> Iterator[None]:
        """The transaction in which to take the steps below.

        Its rechecks are stored at its end, so that it cannot act on them before they commit. This
        node will look after them, and after the jobs that it has scheduled, so no other is told.
        Should it die first, their polls find them.
        """
        self._released_until = due.NextDue(0, 0)
        with db.transaction():
            with db.collecting() as outbox:
                yield
            transitions.insert_rechecks(db, outbox.rechecks)
            next_due = self._next_due_after(db, outbox)
            queues = outbox.notifications - {notify.ANYTHING, notify.RECHECK}
            db.wake_all(queues)
        self._expect(next_due)
        self.add(queues)

    def _next_due_after(self, db: Database, outbox: Outbox) -> due.NextDue:
        job, recheck = self.next_due
        soonest = min([at.timestamp() if at else 0 for _, _, at in outbox.rechecks], default=inf)
        has_staged, has_rechecked = self._released_until
        # With a recheck of our own due at once, the time of the next is of no use yet.
        if has_staged or (has_rechecked and soonest) or notify.ANYTHING in outbox.notifications:
            # What was due and is still there is locked by someone, and we must not spin on it.
            retry_at = time.time() + LOCKED_SECONDS
            stored = zip(due.next_due(db), self._released_until, strict=True)
            job, recheck = (retry_at if at <= until else at for at, until in stored)
        return due.NextDue(job, min(recheck, soonest))

    def release_due(self, db: Database) -> None:
        """Make available the jobs whose time has come, or whose wait is over."""
        now = time.time()
        # After a full chunk there may be more, so its time stays due.
        has_rechecked = self.next_due.recheck <= now and self.recheck(db) < CHUNK
        has_staged = self.next_due.job <= now and due.stage(db) < CHUNK
        self._released_until = due.NextDue(now if has_staged else 0, now if has_rechecked else 0)
        assert db.outbox
        self.add(db.outbox.notifications - {notify.ANYTHING, notify.RECHECK})

    def recheck(self, db: Database) -> int:
        """Act on a chunk of due rechecks, and count them."""
        rechecks = due.take_rechecks(db)
        subjects: due.Subjects = defaultdict(set)
        for kind, subject in rechecks:
            subjects[kind].add(subject)
        for kinds, act in features.RECHECKS.items():
            if any(subjects[kind] for kind in kinds):
                act(db, subjects, self.workers)
        return len(rechecks)

    def claim(
        self, db: Database, queue: str, free: int, ahead: int = 0, *, flush: bool = False
    ) -> Claimed:
        """Claim from a queue, and then send it to the back so that the others are tried first."""
        now = transitions.now()
        request = Request(
            db=db, queue=queue, token=new_token(), now=now, among=self._among, flush=flush
        )
        took = claim(request, self._rules, self._node, free, ahead)
        if took.needs_slot and not took.jobs:
            return took  # It stays in front, or other queues would claim ahead of it for ever.
        self.ready.pop(queue, None)
        if request.put_off and not took.jobs:
            self.was_put_off = True  # Another try at once would only find the same locks.
        elif not took.is_empty:
            self.ready[queue] = None
        elif db.outbox and self._among is not Among.SUSPECTS:
            db.outbox.notifications.discard(queue)  # We have taken all that we made available.
        return took

    def note_started(self, db: Database, jobs: list[Claim], by: float) -> None:
        for rule in self._rules:
            rule.note_started(db, jobs, by)

    def note_outcomes(self, outcomes: list[Outcome]) -> None:
        for rule in self._rules:
            rule.note_outcomes(outcomes)

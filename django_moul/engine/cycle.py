"""What there is to do in the queues, and the steps that do it.

A node's dispatcher and `drain()` both go round these steps: poll, release what is due, claim, and
report back. They differ only in when they take each, and in where the claimed jobs run.
"""

import time
from collections.abc import Collection

from django_moul.core import due, transitions
from django_moul.core.claim import Claimed, claim
from django_moul.core.outcomes import Claim, Outcome, new_token
from django_moul.core.rules import Among, Request, Workers
from django_moul.db import Database
from django_moul.engine import features
from django_moul.rules import suspects

LOCKED_SECONDS = 0.05  # The pause before another try at due jobs that someone has locked.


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

    def poll(self, db: Database) -> None:
        with db.reading():
            self.next_due = due.next_due(db)
            self._closed = {queue for rule in self._rules for queue in rule.closed_queues(db)}
            is_for_suspects = self._among is Among.SUSPECTS
            queues = suspects.waiting(db, self._served) if is_for_suspects else due.queues(db)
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

    def prepare(self) -> None:
        """Do what the last claim could not do under its locks. Call this between transactions."""
        for rule in self._rules:
            rule.prepare()

    # The caller has a transaction open for each of these.

    def release_due(self, db: Database) -> bool:
        """Make available the jobs whose time has come, or whose wait is over.

        Returns whether anything may have changed, in which case the caller should poll again.
        """
        now = time.time()
        has_changed = self.next_due.recheck <= now
        if has_changed:
            self.recheck(db)
        if self.next_due.job <= now:
            if due.stage(db):
                has_changed = True
            else:
                self.next_due = self.next_due._replace(job=now + LOCKED_SECONDS)
        return has_changed

    def recheck(self, db: Database) -> None:
        """Act on a batch of due rechecks. The jobs that this frees can be claimed at once."""
        subjects = due.take_rechecks(db)
        db.woken.clear()
        for kinds, act in features.RECHECKS.items():
            if any(subjects[kind] for kind in kinds):
                act(db, subjects, self.workers)
        self.add(db.woken)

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
        if not took.is_empty:
            self.ready[queue] = None
        return took

    def note_started(self, db: Database, jobs: list[Claim], by: float) -> None:
        for rule in self._rules:
            rule.note_started(db, jobs, by)

    def note_outcomes(self, outcomes: list[Outcome]) -> None:
        for rule in self._rules:
            rule.note_outcomes(outcomes)

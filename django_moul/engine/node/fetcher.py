"""Which jobs a node claims: from one queue after another, as many as it can start.

Only the dispatcher's thread uses a Fetcher.
"""

import math
import time
from collections.abc import Iterable
from typing import NamedTuple

from django_moul.core.outcomes import Claim
from django_moul.db import Database
from django_moul.engine.cycle import Cycle
from django_moul.engine.node.crowding import Crowding
from django_moul.engine.node.prefetch import Prefetch
from django_moul.engine.shared import Loan, NodeConfig

MAX_CLAIM = 1000  # Jobs in one transaction, which on SQLite holds the site's write lock too.


class Capacity(NamedTuple):
    free: int  # Jobs that would start at once.
    ahead: int  # Further jobs, which would wait for a slot.


class Fetcher:
    def __init__(self, config: NodeConfig, cycle: Cycle, crowding: Crowding) -> None:
        self._config = config
        self._cycle = cycle
        self._crowding = crowding
        self._unfinished = 0  # Claimed jobs that have no outcome yet.
        # How many more of those each queue may have, for the queues that have a cap.
        self._left_of_cap = config.caps
        self._lent = dict.fromkeys(config.caps, 0)
        self.prefetch = Prefetch(crowding)
        self.claimed_count = 0

    def has_capacity(self) -> bool:
        return any(sum(self._capacity(queue)) for queue in self._cycle.ready)

    def lend(self, loans: Iterable[Loan]) -> None:
        """Leave to suspects the slots of capped queues that the supervisor asks for."""
        for queue, loan in zip(self._lent, loans, strict=False):
            read_at = time.monotonic()
            slots = loan.slots
            self._left_of_cap[queue] -= slots - self._lent[queue]
            self._lent[queue] = slots
            if self._left_of_cap[queue] >= 0:
                loan.free_at = read_at

    def claim(self, db: Database) -> list[Claim]:
        """Nothing counts as claimed until `note_committed`, since the transaction may fail."""
        ready = self._cycle.ready
        claimed: list[Claim] = []
        for queue in list(ready):
            if self._left_of_cap.get(queue, math.inf) <= 0:
                continue
            free, ahead = self._capacity(queue, len(claimed))
            if not free + ahead:
                if queue in self._left_of_cap:
                    # It needs a free slot, and would never get one if others kept claiming ahead.
                    self.prefetch.note_claim(needs_slot=True)
                break
            if not ahead:
                free = math.ceil(free / len(ready))  # The queues share the free slots.
            took = self._cycle.claim(db, queue, free, ahead, flush=self._config.burst)
            claimed += took.jobs
            self.prefetch.note_claim(took.needs_slot)
            if took.needs_slot and not took.jobs:
                break
        return claimed

    def note_committed(self, claimed: list[Claim]) -> None:
        self.claimed_count += len(claimed)
        self._count_unfinished(claimed, +1)

    def note_finished(self, jobs: list[Claim]) -> None:
        self._count_unfinished(jobs, -1)

    @property
    def allowance(self) -> float:
        """How many more jobs the node may claim before it is replaced."""
        return (self._config.max_jobs or math.inf) - self.claimed_count

    def _count_unfinished(self, jobs: list[Claim], change: int) -> None:
        self._unfinished += change * len(jobs)
        if self._left_of_cap:
            for job in jobs:
                if job.queue in self._left_of_cap:
                    self._left_of_cap[job.queue] -= change

    def _capacity(self, queue: str, claimed: int = 0) -> Capacity:
        """`claimed` counts the jobs that this transaction has taken from other queues."""
        most = int(min(self.allowance, MAX_CLAIM)) - claimed
        free = self._crowding.open_slots - self._unfinished - claimed
        already_ahead = max(0, -free)
        ahead = self.prefetch.ahead - already_ahead
        if queue in self._left_of_cap:
            free = min(free, self._left_of_cap[queue])
            ahead = 0
        free = max(0, min(free, most))
        return Capacity(free, max(0, min(ahead, most - free)))

"""Keeping suspects within the caps of `--queues`, although each runs in a node of its own.

Such a node borrows one of the slots that the cap allows the ordinary nodes. The lender counts that
slot as taken, and says when its own jobs have left it free. Only then does the borrower start.
"""

import time
from collections import Counter

from django_moul.engine.shared import NodeConfig
from django_moul.engine.supervisor.process import NodeProcess


class BorrowedSlots:
    def __init__(self, config: NodeConfig, process_count: int) -> None:
        self._caps = config.caps
        self._process_count = process_count
        self._lenders: dict[int, NodeProcess] = {}
        self.counts: Counter[str] = Counter()  # By queue. One without a cap needs no lender.

    def add_lender(self, number: int, process: NodeProcess) -> None:
        """A node takes over the loans of the one that it replaces, which had the same number."""
        self._lenders[number] = process
        self._tell_lenders()

    def can_borrow(self, queue: str) -> bool:
        cap = self._caps.get(queue)
        return cap is None or self.counts[queue] < cap * self._process_count

    def borrow(self, queue: str) -> float:
        """Return the time of the request, to give to `is_free`."""
        self.counts[queue] += 1
        self._tell_lenders()
        return time.monotonic()

    def give_back(self, queue: str) -> None:
        self.counts[queue] -= 1
        self._tell_lenders()

    def is_free(self, queue: str, asked_at: float) -> bool:
        """A node that has yet to work has no jobs, and reads its loans before it claims any."""
        if queue not in self._caps:
            return True
        index = list(self._caps).index(queue)
        working = [p for p in self._lenders.values() if p.has_worked and not p.has_exited]
        loans = [process.shared.loans[index] for process in working]
        return all(loan.free_at > asked_at for loan in loans if loan.slots)

    def _tell_lenders(self) -> None:
        for number, process in self._lenders.items():
            for index, queue in enumerate(self._caps):
                even_share = (self.counts[queue] + number) // self._process_count
                process.shared.loans[index].slots = even_share

"""How many jobs to claim beyond the free slots.

A claim costs far more than a tiny job, so tiny jobs are claimed hundreds at a time. But a job that
waits here cannot go to another node, so a node takes only what it will start in a moment.
"""

from django_moul.core.outcomes import Ending, Outcome
from django_moul.engine.node.crowding import Crowding

HORIZON_SECONDS = 0.02  # A node claims the jobs that it expects to start within this time.
MAX_WAIT_SECONDS = 0.05  # A job that has waited this long for a slot goes back to its queue.
MAX_AHEAD = 2000


class Prefetch:
    def __init__(self, crowding: Crowding) -> None:
        self._crowding = crowding
        self._run_seconds: float | None = None  # A moving average, once a job has ended.
        self._reach = 0  # It grows while claims succeed, so few rows are read only to be left.

    @property
    def ahead(self) -> int:
        if self._run_seconds is None:
            return 0
        expected = self._crowding.open_slots * HORIZON_SECONDS / max(self._run_seconds, 1e-9)
        return min(self._reach, int(expected))

    def note_outcomes(self, outcomes: list[Outcome]) -> None:
        if Ending.UNSTARTED in [outcome.ending for outcome in outcomes]:
            # We claimed too many, so the jobs have become slower than the average says.
            self._run_seconds = max(self._run_seconds or 0, MAX_WAIT_SECONDS)
            self._reach = 0
        elif outcomes:
            mean = sum([outcome.ran for outcome in outcomes]) / len(outcomes)
            before = mean if self._run_seconds is None else self._run_seconds
            weight = len(outcomes) / (len(outcomes) + self._crowding.open_slots)
            self._run_seconds = before + (mean - before) * weight

    def note_claim(self, needs_slot: bool) -> None:
        """`needs_slot` says that the queue's next job may not be claimed ahead."""
        self._reach = 0 if needs_slot else min(2 * self._reach + 1, MAX_AHEAD)

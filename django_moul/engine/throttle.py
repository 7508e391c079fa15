"""Keeping a flood of like log lines down to what a person can read."""

import logging
import time
from collections.abc import Callable

from django_moul.core.outcomes import Ending, Outcome

logger = logging.getLogger("django_moul.jobs")

REPORT_SECONDS = 5
COMPLETIONS_A_SECOND = 10
ENDED_WELL = (Ending.COMPLETED, Ending.SNOOZED, Ending.SUSPENDED)


class Throttle:
    """Lets the first few lines of each period through, and has the others reported as a count."""

    def __init__(self, lines: int, seconds: float, report: Callable[[int], object]) -> None:
        """`report` is given the number of lines in the period so far."""
        self._lines = lines
        self._seconds = seconds
        self._report = report
        self._count = 0
        self._reported = 0  # Lines that were let through, or that a report has counted.
        self._reported_at = 0.0
        self._period_ends = 0.0

    def take(self, wanted: int = 1) -> int:
        """Return how many of these lines may be written."""
        now = time.monotonic()
        if now > self._period_ends:
            self.flush()
            self._count = 0
            self._reported = 0
            self._reported_at = now
            self._period_ends = now + self._seconds
        allowed = max(0, min(wanted, self._lines - self._count))
        self._count += wanted
        self._reported += allowed
        # No timer reports for us, so a flood is reported as it grows tenfold, or as time passes.
        if self._count >= 10 * self._reported or now > self._reported_at + REPORT_SECONDS:
            self.flush()
        return allowed

    def flush(self) -> None:
        if self._count > self._reported:
            self._reported = self._count
            self._reported_at = time.monotonic()
            self._report(self._count)


class CompletionLog(Throttle):
    """A debug line for each job that ended well. Failures are logged where they happen."""

    def __init__(self) -> None:
        super().__init__(COMPLETIONS_A_SECOND, 1, _report_completions)

    def note(self, outcomes: list[Outcome]) -> None:
        if not logger.isEnabledFor(logging.DEBUG):
            return
        ended = [outcome for outcome in outcomes if outcome.ending in ENDED_WELL]
        for outcome in ended[: self.take(len(ended))]:
            job = outcome.claim
            how = f"{outcome.ending.name.lower()} in {outcome.ran * 1000:.1f} ms"
            extra = {"job_id": job.id, "worker": job.worker}
            logger.debug("%s %s %s", job.worker, job.id, how, extra=extra)


def _report_completions(count: int) -> None:
    logger.debug("… %s jobs within a second", f"{count:,}")

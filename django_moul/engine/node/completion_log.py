"""A debug line for each job that ended well. Failures are logged where they happen."""

import logging

from django_moul.core.outcomes import Ending, Outcome
from django_moul.engine.throttle import Throttle

logger = logging.getLogger("django_moul.jobs")

LINES_A_SECOND = 10
LOGGED = (Ending.COMPLETED, Ending.SNOOZED, Ending.SUSPENDED)


class CompletionLog:
    def __init__(self) -> None:
        self._throttle = Throttle(LINES_A_SECOND, 1, _report)

    def note(self, outcomes: list[Outcome]) -> None:
        if not logger.isEnabledFor(logging.DEBUG):
            return
        ended = [outcome for outcome in outcomes if outcome.ending in LOGGED]
        for outcome in ended[: self._throttle.take(len(ended))]:
            job = outcome.claim
            how = f"{outcome.ending.name.lower()} in {outcome.ran * 1000:.1f} ms"
            extra = {"job_id": job.id, "worker": job.worker}
            logger.debug("%s %s %s", job.worker, job.id, how, extra=extra)

    def flush(self) -> None:
        self._throttle.flush()


def _report(count: int) -> None:
    logger.debug("… %s jobs within a second", f"{count:,}")

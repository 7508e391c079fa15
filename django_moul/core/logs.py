"""Storing and reading the log lines of jobs whose worker has the `log` option."""

from collections.abc import Sequence
from datetime import UTC, datetime

from django_moul.core.outcomes import Claim, Line
from django_moul.db import Database
from django_moul.fields import as_django_time
from django_moul.models import LogLine

MAX_LINES = 1000  # For each job, over all its attempts. The newest are kept.
LINES_A_STATEMENT = 100  # So that the longest lines still fit one of MySQL's packets.


def save(db: Database, logs: Sequence[tuple[Claim, Sequence[Line]]]) -> None:
    """Add lines, in the caller's transaction. A line that is stored already is skipped."""
    existing = set(db.keep([job.id for job, _ in logs]))
    for job, lines in logs:
        if job.id in existing and lines:
            rows = [_row(job, line) for line in lines]
            LogLine.objects.bulk_create(rows, LINES_A_STATEMENT, ignore_conflicts=True)
            _drop_oldest(job.id)


def lines_of(job_id: str) -> list[LogLine]:
    """A job's lines, oldest first. They are not masked."""
    return list(LogLine.objects.filter(job_id=job_id).order_by("id"))


def _row(job: Claim, line: Line) -> LogLine:
    return LogLine(
        job_id=job.id,
        claim=job.token,
        attempt=job.attempt,
        number=line.number,
        at=as_django_time(datetime.fromtimestamp(line.at, UTC)),
        level=line.level,
        logger=line.logger,
        message=line.message,
    )


def _drop_oldest(job_id: str) -> None:
    # Deleting by id locks only those rows. On MySQL a range would also lock other jobs' gaps.
    newest_first = LogLine.objects.filter(job_id=job_id).order_by("-id")
    surplus = list(newest_first.values_list("id", flat=True)[MAX_LINES:])
    if surplus:
        LogLine.objects.filter(id__in=surplus).delete()

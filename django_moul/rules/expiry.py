"""Discarding the jobs that have not started by their expiry time."""

from django_moul.core import transitions
from django_moul.core.outcomes import Claim
from django_moul.core.rules import Request, Rule
from django_moul.exceptions import JobExpired
from django_moul.rules import unique


class Expiry(Rule):
    def admit(self, request: Request, jobs: list[Claim]) -> list[Claim]:
        now = request.now.timestamp()
        late = {job.id for job in jobs if job.expires and job.expires <= now and job.attempt == 1}
        if not late:
            return jobs
        error = JobExpired("It had not started by its expiry time.")
        change = transitions.discard(error, request.now)
        rows = transitions.lock(request.db, late)
        transitions.move(request.db, [(row, dict(change)) for row in rows])
        unique.close(request.db, late)
        return [job for job in jobs if job.id not in late]

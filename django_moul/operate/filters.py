"""The filters beside a search, as the admin, REST and the command line take them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from itertools import product

from django.db.models import Q
from django.db.models.functions import Lower
from django.db.models.lookups import In
from django.utils import timezone

from django_moul import options, validation
from django_moul.fields import as_django_time
from django_moul.models import Dependency, Job, JobQuerySet, State
from django_moul.operate import stats

# Two more names that the state filter takes. They choose the jobs that `stats.failing` counts.
FAILURES = {"failed": stats.FAILED_STATES, "retrying": stats.RETRYING_STATES}
STATES = (*State.values, *FAILURES)
NOWHERE = "unknown"  # As `raised_in`, it chooses the failures that have no place, such as timeouts.

_HAS_FAILED = Q(cause__isnull=False) & ~Q(cause__startswith=stats.CANCELLATION)

_WITH_ZONE_NAME = re.compile(r"(.+:[0-9]{2}) ([A-Z]{3,5})")
_AGO = re.compile(r"([0-9]{1,4}) ?(s|m|min|h|d)")
_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True, kw_only=True)
class Filters:
    """None lets every job through."""

    state: str | None = None
    queue: str | None = None
    worker: str | None = None
    cause: str | None = None
    raised_in: str | None = None
    tag: str | None = None
    parent: str | None = None
    node: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    failed_since: datetime | None = None
    completed_since: datetime | None = None

    @property
    def states(self) -> tuple[str, ...]:
        if self.state in FAILURES:
            return FAILURES[self.state]
        return (self.state,) if self.state else tuple(State.values)

    @property
    def names(self) -> dict[str, str]:
        """The filters that some state's index can serve."""
        given = {"queue": self.queue, "worker": self.worker, "cause": self.cause}
        return {column: value for column, value in given.items() if value is not None}

    def jobs(self) -> JobQuerySet:
        jobs = self.jobs_in_any_state()
        if not self.state:
            return jobs
        # SQLite uses a partial index for one state, or for an OR of them, but not for IN.
        return jobs.filter(Q(*(("state", state) for state in self.states), _connector=Q.OR))

    def jobs_in_any_state(self) -> JobQuerySet:
        """The jobs that pass every other filter, for a caller that tests the state itself."""
        jobs: JobQuerySet = Job.objects.filter(**self.names)
        if self.state in FAILURES:
            jobs = jobs.filter(_HAS_FAILED)
        if self.raised_in is not None:
            jobs = jobs.filter(raised_in=None if self.raised_in == NOWHERE else self.raised_in)
        if self.since:
            jobs = jobs.filter(inserted_at__gte=as_django_time(self.since))
        if self.until:
            jobs = jobs.filter(inserted_at__lt=as_django_time(self.until))
        if self.failed_since:
            jobs = jobs.filter(failed_at__gte=as_django_time(self.failed_since), cancelled_at=None)
        if self.completed_since:
            jobs = jobs.filter(completed_at__gte=as_django_time(self.completed_since))
        if self.parent:
            jobs = jobs.filter(has_parent(self.parent))
        if self.node:
            jobs = jobs.filter(attempted_by=self.node)
        return jobs.tagged(self.tag) if self.tag else jobs


def has_state(name: str) -> Q:
    """The name is one of `STATES`. `Lower` keeps a planner from reading a whole state's index."""
    has_failed = _HAS_FAILED if name in FAILURES else Q()
    return Q(In(Lower("state"), FAILURES.get(name, [name]))) & has_failed


def has_parent(job_id: str) -> Q:
    links = Dependency.objects.filter(job_id=job_id, step__isnull=False)
    return Q(pk__in=links.values("upstream_id"))


def parse(given: Mapping[str, str | None]) -> Filters:
    """Filters as a person typed them. Raises InvalidJob, naming the one at fault."""
    return Filters(**validation.clean(given, _CHECKS, "filter"))


def _state(text: str) -> str:
    if text.strip().lower() not in STATES:
        raise ValueError(f"must be one of {', '.join(STATES)}")
    return text.strip().lower()


def _moment(text: str, end_of_day: bool) -> datetime:
    """A time without an offset is in the current zone."""
    text = text.strip()
    ago = _AGO.fullmatch(text.lower())
    if ago and text.endswith("M"):
        raise ValueError("must give minutes as 1m and a month as 30d, since M could be either")
    if ago:
        return datetime.now(UTC) - timedelta(seconds=int(ago[1]) * _UNIT_SECONDS[ago[2]])
    with suppress(ValueError, OverflowError):
        try:
            day = date.fromisoformat(text) + timedelta(days=end_of_day)
            moment = datetime.combine(day, time.min)
        except ValueError:
            moment = _time(text.upper())
        return validation.moment(moment if moment.tzinfo else timezone.make_aware(moment))
    raise ValueError("must be like 2030-01-31, 2030-01-31T09:00, or 15m, 2h or 7d for so long ago")


def _time(text: str) -> datetime:
    """In ISO 8601, or as the pages show it, with the name of the zone."""
    named = _WITH_ZONE_NAME.fullmatch(text)
    if not named:
        return datetime.fromisoformat(text)
    for zone, fold in product([timezone.get_current_timezone(), UTC], [0, 1]):
        moment = datetime.fromisoformat(named[1]).replace(tzinfo=zone, fold=fold)
        if moment.tzname() == named[2]:
            return moment
    raise ValueError("must be in UTC or in the site's zone")


_CHECKS: dict[str, validation.Check] = {
    **dict.fromkeys(["queue", "worker", "cause", "raised_in", "parent", "node"], str),
    "state": _state,
    "tag": options.tag,
    **dict.fromkeys(
        ["since", "failed_since", "completed_since"],
        lambda text: _moment(str(text), end_of_day=False),
    ),
    "until": lambda text: _moment(str(text), end_of_day=True),
}

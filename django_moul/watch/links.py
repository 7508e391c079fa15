"""The signed URL that lets its holder watch one job."""

import time
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from django.core import signing
from django.core.exceptions import ImproperlyConfigured
from django.urls import NoReverseMatch, reverse

from django_moul import validation
from django_moul.exceptions import InvalidJob
from django_moul.models import Job

SALT = "django_moul.watch"
USUAL_SECONDS = timedelta(days=1).total_seconds()


class Link(NamedTuple):
    """What a URL was signed for. Its holder can read this, and cannot change it."""

    job_id: str
    inserted_at: str  # A later job may be given the same id, and must not be shown.
    shows_result: bool
    may_cancel: bool
    expires: float  # In seconds since 1970.

    def is_for(self, inserted_at: datetime) -> bool:
        return self.inserted_at == _spelt(inserted_at)

    @property
    def seconds_left(self) -> float:
        return self.expires - time.time()


def url_of(job: Job, **options: Any) -> str:
    if job.inserted_at is None:
        raise InvalidJob("Only a job that has been enqueued can be watched.")
    checks = {"result": validation.flag, "cancel": validation.flag, "expires": _expiry}
    given = validation.clean(options, checks, "option")
    link = Link(
        job.id,
        _spelt(job.inserted_at),
        shows_result=given.get("result", False),
        may_cancel=given.get("cancel", False),
        expires=given.get("expires") or _expiry(USUAL_SECONDS),
    )
    try:
        return reverse("moul:watch", args=[signing.Signer(salt=SALT).sign_object(link)])
    except NoReverseMatch:
        raise ImproperlyConfigured(
            'To watch jobs, add path("api/moul/", include("django_moul.urls")) to your urls.py.'
        ) from None


def read(token: str) -> Link:
    """Raises BadSignature for a token that we did not make. The link may have expired."""
    return Link(*signing.Signer(salt=SALT).unsign_object(token))


def _expiry(value: object) -> float:
    if isinstance(value, datetime):
        return validation.moment(value).timestamp()
    return round(time.time() + validation.positive_duration(value), 3)


def _spelt(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat()

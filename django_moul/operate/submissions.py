"""What the admin remembers between requests: forms that were sent, and rows that were chosen."""

import secrets
from datetime import timedelta
from typing import Any

from django.db.models import Exists, OuterRef
from django.utils import timezone

from django_moul.db import chunks
from django_moul.models import Job, Selection, Submission

KEEP = timedelta(days=1)


def begin(key: str) -> bool:
    """Note that a form has been sent. False if it was sent before."""
    Submission.objects.filter(created_at__lt=timezone.now() - KEEP).delete()
    _, is_new = Submission.objects.get_or_create(id=key, defaults={"created_at": timezone.now()})
    return is_new


def exists(key: str) -> bool:
    return Submission.objects.filter(pk=key).exists()


def finish(key: str, report: Any) -> None:
    Submission.objects.filter(pk=key).update(report=report)


def forget(key: str) -> None:
    """Let a form whose action failed be sent again."""
    Submission.objects.filter(pk=key).delete()


def report_of(key: str) -> Any:
    """None while the form's action is under way."""
    return Submission.objects.filter(pk=key).values_list("report", flat=True).first()


def save_selection(ids: list[Any]) -> str:
    """Store the keys of some jobs or other rows, and return the token that gives them back.

    They are kept for a day, and for as long as there is a job whose id is the token.
    """
    token = secrets.token_hex(16)
    now = timezone.now()
    has_job = Exists(Job.objects.filter(pk=OuterRef("token")))
    Selection.objects.filter(~has_job, created_at__lt=now - KEEP).delete()
    for chunk in chunks(ids):
        Selection.objects.create(token=token, created_at=now, ids=chunk)
    return token


def selection(token: str) -> list[Any]:
    """The keys that were stored under a token, or none if it has expired."""
    stored = Selection.objects.filter(token=token).order_by("id").values_list("ids", flat=True)
    return [key for keys in stored for key in keys]

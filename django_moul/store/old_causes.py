"""Masking the causes that version 0.1.0 stored.

A cause is shown, and put in links, where its job's secrets are not at hand. So it is masked before
it is stored, which 0.1.0 did not do.
"""

from typing import Any

from django_moul import models
from django_moul.masking import Masker
from django_moul.models import Job
from django_moul.store.databases import batches
from django_moul.store.failures import cause_of

JOBS_READ_AT_ONCE = 200  # Each may bring a megabyte of arguments.

_UPGRADE = ("django_moul", "0002_release_0_2")


def mask_after_upgrade(using: str, plan: Any = None, **kwargs: object) -> None:
    """Receives `post_migrate`. Unlike a migration, it holds no lock on the table as it works."""
    applied = [(step.app_label, step.name) for step, is_backwards in plan or () if not is_backwards]
    if _UPGRADE not in applied or using != models.alias():
        return
    failed = Job.objects.filter(cause__isnull=False, error__isnull=False)
    for ids in batches(list(failed.values_list("id", flat=True)), JOBS_READ_AT_ONCE):
        rows = failed.filter(pk__in=ids).values_list("id", "worker", "args", "meta", "error")
        for job_id, worker, args, meta, error in rows:
            masked = Masker(worker, args, meta).error_line(error or "")
            if masked != error:
                name, _, message = masked.partition(": ")
                # A job that has failed anew since it was read keeps its new cause.
                failed.filter(pk=job_id, error=error).update(cause=cause_of(name, message))

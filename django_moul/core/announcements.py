"""Sending job_completed, job_failed and job_discarded, once the change has been committed."""

import operator
from collections.abc import Callable
from functools import partial

from django.dispatch import Signal

from django_moul import compat, models, reporting
from django_moul.db import Database

# A worker replaces this, to call receivers on a thread where they hold up no job.
deliver: Callable[[Callable[[], object]], object] = operator.call


def announce(db: Database, signal: Signal, ids: list[str]) -> None:
    """Send a signal about jobs that this transaction has changed, unless it is rolled back."""
    if ids and signal.receivers:
        # Read now: by the time a receiver runs, a job may have moved on or been deleted.
        jobs = list(models.Job.objects.filter(pk__in=ids))
        db.afterwards(partial(_after_commit, db, signal, jobs))


def _after_commit(db: Database, signal: Signal, jobs: list["models.Job"]) -> None:
    """Our own block has ended, but it may have been only a savepoint in the caller's."""
    if compat.is_in_test_transaction_only(db.connection):
        send(signal, jobs)
    else:
        db.connection.on_commit(partial(send, signal, jobs))


def send(signal: Signal, jobs: list["models.Job"]) -> None:
    """The one way out for these signals. The change is committed by now."""
    for job in jobs:
        call_receivers = partial(signal.send_robust, models.Job, job=job)
        deliver(partial(reporting.about, job.worker, call_receivers))

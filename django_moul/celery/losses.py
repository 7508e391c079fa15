"""Telling Celery of a task that did not end by itself: a crash, a timeout, an expiry or a cancel.

Discarding such a job enqueues `report`, so no crash can lose the news. Celery's `Request` then does
what it does in a Celery worker's main process, which may be to deliver the task again.
"""

from contextlib import suppress
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.app.task import Context
from celery.exceptions import NotRegistered, TaskRevokedError, WorkerLostError
from django.db import transaction
from kombu.exceptions import ContentDisallowed, DecodeError

from django_moul import worker
from django_moul.celery import app, messages, revoking
from django_moul.jobs import registry
from django_moul.models import Job, alias

KEEP_SECONDS = 3600


@worker(name="celery.report_loss", keep=KEEP_SECONDS)
def report(job_id: str) -> None:
    job = Job.objects.filter(pk=job_id, state="discarded").first()
    if job is None:  # Someone has retried or deleted it since.
        return

    def reject(logger: object, errors: object, requeue: bool) -> None:
        if requeue:
            _deliver_again(job)

    registry.find(job.worker)
    try:
        request = messages.request(job.args, on_reject=reject)
    except (NotRegistered, ContentDisallowed, DecodeError) as error:
        app.get().backend.mark_as_failure(job.meta["task_id"], error)
        return
    if not request.task.acks_late:
        request.acknowledge()
    _tell(request, job)


def _tell(request: Any, job: Job) -> None:
    cause = job.errors[-1]["exception"].rpartition(".")[2]
    # A suspect's node died under a supervisor that lived on, as a child of Celery's pool might.
    is_whole_worker_lost = cause == "JobInterrupted" or (cause == "WorkerDied" and not job.suspect)
    if cause in ("JobCancelled", "JobExpired"):
        _revoke(request, job, expired=cause == "JobExpired")
    elif cause == "TimeoutError":
        request.on_timeout(soft=False, timeout=job.timeout or request.task.time_limit)
    elif is_whole_worker_lost and request.task.acks_late:
        _deliver_again(job)
    else:
        try:
            raise WorkerLostError(job.error)
        except WorkerLostError:
            request.on_failure(ExceptionInfo())


def _revoke(request: Any, job: Job, *, expired: bool) -> None:
    """Unlike Celery, this also tells the errbacks and the rest of a chain."""
    backend = request.task.backend
    revoking.forget(request.id)
    has_started = job.attempt == job.max_attempts
    with suppress(NotImplementedError):  # The app keeps no results.
        if has_started and backend.get_state(request.id) == states.SUCCESS:
            return  # It finished before it could be stopped.
    context = Context(request.request_dict, **request.message.payload[2])
    backend.mark_as_failure(
        request.id,
        TaskRevokedError("expired" if expired else "revoked"),
        request=context,
        store_result=request.store_errors,
        state=states.REVOKED,
    )
    signals.task_revoked.send(
        request.task, request=context, terminated=has_started, signum=None, expired=expired
    )


def _deliver_again(job: Job) -> None:
    with transaction.atomic(alias()):
        job.args = messages.redelivered(job.args)
        job.save(update_fields=["args"])
        job.retry()

"""Telling Celery of a task that did not end by itself: a crash, a timeout, an expiry or a cancel.

Discarding such a job enqueues `report`, so no crash can lose the news. Celery's `Request` then does
what it does in a Celery worker's main process, which may be to deliver the task again.
"""

from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.exceptions import NotRegistered, TaskError, TaskRevokedError, WorkerLostError
from kombu.exceptions import ContentDisallowed, DecodeError

from django_moul import worker
from django_moul.celery import app, messages, revoking
from django_moul.db import database
from django_moul.jobs import registry
from django_moul.models import Job

KEEP_SECONDS = 3600
DEATHS = ("WorkerDied", "JobInterrupted", "SystemExit", "KeyboardInterrupt")


# The site's MOUL["DEFAULTS"] must not be able to turn this job's retries off.
@worker(name="celery.report_loss", keep=KEEP_SECONDS, retry_on=Exception, max_attempts=20)
def report(job_id: str) -> None:
    job = Job.objects.filter(pk=job_id, state="discarded").first()
    if job is None or _cause(job) == "Discard":  # Someone has retried or deleted it since.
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


def _cause(job: Job) -> str:
    return str(job.errors[-1]["exception"].rpartition(".")[2])


def _has_started(job: Job) -> bool:
    return job.attempt == job.max_attempts == 1


def _tell(request: Any, job: Job) -> None:
    cause = _cause(job)
    # A suspect's node died under a supervisor that lived on, as a child of Celery's pool might.
    is_whole_worker_lost = cause == "JobInterrupted" or (cause == "WorkerDied" and not job.suspect)
    has_succeeded = _has_started(job) and _has_succeeded(request)
    if has_succeeded:
        _return_to_chord(request)
    if is_whole_worker_lost and request.task.acks_late:
        _deliver_again(job)
    elif has_succeeded:
        return
    elif cause in ("JobCancelled", "JobExpired"):
        _revoke(request, job, expired=cause == "JobExpired")
    elif cause == "TimeoutError":
        request.on_timeout(soft=False, timeout=job.timeout or request.task.time_limit)
    else:
        # Celery may deliver a lost task for ever, so an error, such as a middleware's, is no loss.
        _fail(request, WorkerLostError(job.error) if cause in DEATHS else TaskError(job.error))


def _has_succeeded(request: Any) -> bool:
    backend = request.task.backend
    if isinstance(backend, DisabledBackend):
        return False
    return bool(backend.get_state(request.id) == states.SUCCESS)


def _return_to_chord(request: Any) -> None:
    """Celery stores a result before it returns the part. Other backends would count it twice."""
    backend = request.task.backend
    context = _context(request)
    if context.chord and backend.as_uri() == "moul://":
        backend.on_chord_part_return(context, states.SUCCESS, backend.get_result(request.id))


def _fail(request: Any, error: Exception) -> None:
    try:
        raise error
    except Exception:
        request.on_failure(ExceptionInfo())


def _revoke(request: Any, job: Job, *, expired: bool) -> None:
    """Unlike Celery, this also tells the errbacks and the rest of a chain."""
    revoking.forget(request.id)
    context = _context(request)
    request.task.backend.mark_as_failure(
        request.id,
        TaskRevokedError("expired" if expired else "revoked"),
        request=context,
        store_result=request.store_errors,
        state=states.REVOKED,
    )
    signals.task_revoked.send(
        request.task, request=context, terminated=_has_started(job), signum=None, expired=expired
    )


def _context(request: Any) -> Any:
    _, _, links = request.message.payload
    return Context(request.request_dict, **links)


def _deliver_again(job: Job) -> None:
    with database().transaction():
        job.args = messages.redelivered(job.args)
        job.save(update_fields=["args"])
        job.retry()

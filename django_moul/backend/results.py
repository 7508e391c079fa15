"""A job, seen as a TaskResult."""

import dataclasses
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, TypeAlias

import msgspec
from django.utils import timezone

from django_moul import masking, serialization
from django_moul.backend.framework import base
from django_moul.exceptions import CannotRun
from django_moul.fields import as_django_time
from django_moul.flows.running_job import RunningJob
from django_moul.models import Job

Task: TypeAlias = "base.Task[..., Any]"
Result: TypeAlias = "base.TaskResult[..., Any]"
Status = base.TaskResultStatus
# Since 1970, within datetime's range. East of Greenwich, 1970 began before zero.
Seconds = Annotated[float, msgspec.Meta(ge=-86_400, le=2.3e11)]

META_KEY = masking.TASK_META_KEY

_CLOCK_ERROR_SECONDS = 0.001  # A due time loses some precision on its way through a float.
_STATUS = {"executing": Status.RUNNING, "completed": Status.SUCCESSFUL, "discarded": Status.FAILED}
_PUT_BACK = f"{CannotRun.__module__}.{CannotRun.__qualname__}"


class Sent(msgspec.Struct, omit_defaults=True):
    """What a claim lacks of a TaskResult. It travels in `meta`, to spare the node a query."""

    backend: str
    at: Seconds
    priority: int = 0
    run_after: Seconds | None = None

    @classmethod
    def read(cls, meta: Mapping[str, Any]) -> "Sent | None":
        try:
            return msgspec.convert(meta.get(META_KEY), cls)
        except msgspec.ValidationError:  # The job was enqueued by name, or over REST.
            return None


def of_job(declared: Task, job: Job) -> Result:
    sent = Sent.read(job.meta)
    # Not every error comes from an attempt: a job may be cancelled while it waits, or put back.
    tried = [error for error in job.errors if error["node"] and error["exception"] != _PUT_BACK]
    nodes = [error["node"] for error in tried]
    if job.state in ("executing", "completed"):
        nodes.append(job.attempted_by)
    # The start of an earlier attempt is not kept, so its end stands in.
    starts = [as_django_time(datetime.fromisoformat(error["at"])) for error in tried[:1]]
    starts += [job.attempted_at] if job.attempted_at else []
    result: Result = base.TaskResult(
        task=_as_sent(declared, sent, job.queue, -job.priority),
        id=job.id,
        status=_STATUS.get(job.state, Status.READY),
        enqueued_at=_moment(sent.at) if sent else job.inserted_at,
        started_at=min(starts, default=None),
        last_attempted_at=job.attempted_at,
        finished_at=job.completed_at or job.discarded_at,
        args=job.args.get("args", []),
        kwargs=job.args.get("kwargs", {}),
        backend=sent.backend if sent else declared.backend,
        errors=[_error(e["exception"], e["message"], e["traceback"]) for e in job.errors],
        worker_ids=nodes[:1] * (job.attempt - len(nodes)) + nodes,  # Old errors get dropped.
    )
    return amend(result, _return_value=job.result)


def of_first_run(declared: Task, job: RunningJob, node: str) -> "Result | None":
    """None if the job may have a past, which only its row can tell."""
    sent = Sent.read(job.meta)
    if not sent or job.attempt > 1:
        return None
    # A manual retry or a wait resets the attempt number, but it also moves the due time.
    first_due = sent.at if sent.run_after is None else sent.run_after
    if abs(job.claim.due - first_due) > _CLOCK_ERROR_SECONDS:
        return None
    now = timezone.now()
    call = serialization.loads(job.claim.args)
    return base.TaskResult(
        task=_as_sent(declared, sent, job.queue, sent.priority),
        id=job.id,
        status=Status.RUNNING,
        enqueued_at=_moment(sent.at),
        started_at=now,
        last_attempted_at=now,
        finished_at=None,
        args=call.get("args", []),
        kwargs=call.get("kwargs", {}),
        backend=sent.backend,
        errors=[],
        worker_ids=[node],
    )


def amend(result: Result, **fields: object) -> Result:
    """Change a result in place, as Django's own backends do, although its class is frozen."""
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result


def _as_sent(declared: Task, sent: Sent | None, queue: str, priority: int) -> Task:
    """As `using`, but unvalidated: settings may have changed since the job was enqueued."""
    changes: dict[str, object] = {"queue_name": queue, "priority": priority}
    if sent:
        changes |= {
            "backend": sent.backend,
            "run_after": None if sent.run_after is None else _moment(sent.run_after),
        }
    if all(getattr(declared, name) == value for name, value in changes.items()):
        return declared
    task = object.__new__(type(declared))
    for field in dataclasses.fields(declared):
        object.__setattr__(task, field.name, changes.get(field.name, getattr(declared, field.name)))
    return task


def _error(exception: str, message: str, traceback: str) -> base.TaskError:
    if exception.rpartition(".")[2] not in traceback:  # A crash, a cancel or a timeout.
        traceback += f"{exception}: {message}\n"
    return base.TaskError(exception_class_path=exception, traceback=traceback)


def _moment(seconds: float) -> datetime:
    return as_django_time(datetime.fromtimestamp(seconds, UTC))

"""What a job's page shows."""

from datetime import datetime
from typing import Any

from django.db.models import Q, QuerySet
from django.db.models.functions import Length

from django_moul.admin import display
from django_moul.fields import AsWritten
from django_moul.models import Dependency, Job, Pause

MOST = 50  # Steps, upstream jobs and dependants shown.

_LATEST = {
    "available": ("Due, and waiting for a slot", "scheduled_at"),
    "scheduled": ("Due to run", "scheduled_at"),
    "retryable": ("Next attempt", "scheduled_at"),
    "completed": ("Completed", "completed_at"),
    "discarded": ("Discarded", "discarded_at"),
}


def context(job: Job) -> dict[str, Any]:
    pauses = Pause.objects.filter(Q(worker=None) | Q(worker=job.worker), queue=job.queue)
    data = {"Arguments": job.args, "Result": job.result, "Meta": job.meta or None}
    # In order of outcome, so that the first shown are those that hold the job back.
    upstream = job.dependencies.order_by("-outcome")
    dependants = Dependency.objects.filter(upstream_id=job.id)
    return {
        "title": job.worker,
        "subtitle": job.id,
        "job": job,
        "original": job,
        "has_view_permission": True,
        "timeout": job.timeout and display.duration(job.timeout),
        "expires": job.expires_at and display.exact(job.expires_at),
        "pause": job.state != "completed" and pauses.first(),
        "data": {name: display.pretty(value) for name, value in data.items() if value is not None},
        "timeline": _timeline(job),
        "steps": _steps(job),
        "relatives": {
            "Comes after": _relatives(upstream, "upstream_id"),
            "Comes before": _relatives(dependants, "job_id"),
        },
        "most": MOST,
    }


def _timeline(job: Job) -> list[dict[str, Any]]:
    """The latest first."""
    events = [_event("Enqueued", job.inserted_at)]
    for error in job.errors:
        text = f"Attempt {error['attempt']} failed on {error['node']}"
        if not error["node"] or error["exception"].endswith(".JobCancelled"):
            text = "Stopped" if error["node"] else "Did not run"
        events.append(_event(text, datetime.fromisoformat(error["at"]), "discarded", error))
    if job.attempted_at and job.state in ("executing", "completed"):
        text = f"Attempt {job.attempt} started on {job.attempted_by}"
        events.append(_event(text, job.attempted_at, "executing"))
    if job.cancelled_at:
        events.append(_event("Cancelled", job.cancelled_at))
    events.sort(key=lambda event: event["order"])
    if job.state in _LATEST:
        text, column = _LATEST[job.state]
        events.append(_event(text, getattr(job, column), job.state))
    return events[::-1]


def _event(text: str, at: datetime, kind: str = "", error: object = None) -> dict[str, Any]:
    times = {"order": at.timestamp(), "exact": display.exact(at), "relative": display.relative(at)}
    return {"text": text, "kind": kind, "error": error, **times}


def _steps(job: Job) -> list[dict[str, Any]]:
    steps = list(job.steps.order_by("-id").defer("value")[: MOST + 1])
    short = job.steps.alias(size=Length(AsWritten("value"))).filter(
        pk__in=[step.pk for step in steps], size__lte=display.LONGEST
    )
    shown = {
        name: display.MASK if display.is_secret(name) else display.pretty(value, indent=None)
        for name, value in short.values_list("name", "value")
    }
    return [
        {
            "name": step.name,
            "finished": display.relative(step.finished_at),
            "value": shown.get(step.name, "(too long to show)"),
        }
        for step in steps
    ]


def _relatives(edges: QuerySet[Dependency], column: str) -> list[tuple[str, Job | None]]:
    ids = list(edges.values_list(column, flat=True)[: MOST + 1])
    jobs = Job.objects.only("state", "worker").in_bulk(ids)
    return [(job_id, jobs.get(job_id)) for job_id in ids]

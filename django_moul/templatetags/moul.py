"""`{% load moul %}{% job_progress job %}`"""

from datetime import datetime
from typing import Any

from django import template

from django_moul.exceptions import InvalidJob
from django_moul.models import Job
from django_moul.options import Duration

register = template.Library()


@register.inclusion_tag("django_moul/job_progress.html")
def job_progress(
    job: Job,
    *,
    result: bool = False,
    cancel: bool = False,
    expires: Duration | datetime | None = None,
    label: str = "",
) -> dict[str, Any]:
    """Draw a job's progress bar. `label` names it for screen readers.

    The other options are those of `Job.watch_url`.
    """
    if not isinstance(job, Job):
        raise InvalidJob(f"job_progress needs a Job, as enqueue() returns, not {job!r:.100}.")
    url = job.watch_url(result=result, cancel=cancel, expires=expires)
    return {"url": url, "cancel": cancel, "label": label}

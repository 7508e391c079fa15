"""Running a flow again from one of its steps, which cannot be undone and so always asks first."""

import hashlib
from typing import Any, NamedTuple

from django.db.models import QuerySet
from django.http import QueryDict

from django_moul.admin import effects
from django_moul.admin.base import Report
from django_moul.exceptions import InvalidJob
from django_moul.models import Job, Step
from django_moul.operate import masked

MAX_OFFERED = 200

CHANGED: Report = (False, "Nothing was done: the flow has started again since that page was made.")


class Start(NamedTuple):
    """A step that a flow could run again from."""

    key: str  # Stands for it in a form. Its name would do, but may hold a secret.
    name: str


def starts(job: Job) -> list[Start]:
    """The latest first, and always the very first, from which an undone flow must start."""
    if job.state == "executing":
        return []
    names = job.steps.exclude(kind="patch").values_list("name", flat=True)
    latest = list(names.order_by("-position")[:MAX_OFFERED])
    first = names.order_by("position")[:1] if len(latest) == MAX_OFFERED else []
    return [_start(job, name) for name in dict.fromkeys([*latest, *first])]


def _start(job: Job, name: str) -> Start:
    identity = ascii([job.id, job.run_id, name])
    return Start(hashlib.sha256(identity.encode()).hexdigest()[:32], name)


def chosen(job: Job, key: str | None) -> Start | None:
    return next((start for start in starts(job) if start.key == key), None)


def question(job: Job, start: Start) -> dict[str, Any]:
    """What the confirmation page says."""
    forgotten = _forgotten(job, start)
    count = forgotten.count()
    return {
        "from_step": masked.masker_of(job).text(start.name),
        "forgotten": count,
        "effects": effects.of_rerun(job, forgotten),
        "followed_up": effects.count_followed_up([job.id]),
        "fields": [("action", ["rerun"]), ("entry", [start.key]), ("forgotten", [str(count)])],
    }


def is_confirmed(job: Job, start: Start, form: QueryDict) -> bool:
    """The flow may have taken more steps since the question, and it would repeat those too."""
    return "confirmed" in form and form.get("forgotten") == str(_forgotten(job, start).count())


def _forgotten(job: Job, start: Start) -> QuerySet[Step]:
    first = job.steps.exclude(kind="patch").filter(name=start.name).order_by("position")
    return job.steps.filter(position__gte=first.values_list("position", flat=True)[0])


def act(job: Job, start: Start | None) -> Report:
    if not start:
        return CHANGED
    masker = masked.masker_of(job)  # Now, while the steps that tell it of secrets are there.
    try:
        is_rerun = job.retry(from_step=start.name)
    except InvalidJob as refusal:
        return False, f"The job was not rerun. {masker.text(str(refusal))}"
    if not is_rerun:
        return False, "The job was not rerun: it has been deleted."
    return True, f"Reran the job from {masker.text(start.name)}."

"""What the API answers: jobs, schedules, and refusals with a `message` and `fields` at fault."""

from dataclasses import asdict
from datetime import UTC
from typing import Any

from rest_framework.exceptions import APIException
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request
from rest_framework.response import Response

from django_moul import serialization
from django_moul.api import permissions
from django_moul.exceptions import DuplicateJob, InvalidJob, JobExecuting
from django_moul.masking import Masker
from django_moul.models import Job, Schedule
from django_moul.operate import masked, timeline
from django_moul.schedules import actions

TIMES = (
    "inserted_at",
    "scheduled_at",
    "attempted_at",
    "completed_at",
    "discarded_at",
    "cancelled_at",
)
FIELDS = (
    *("id", "state", "queue", "worker", "args", "meta", "tags", "errors", "result", "progress"),
    *("attempt", "max_attempts", "priority", "attempted_by", *TIMES),
)
_READ = (*FIELDS, "waits_for", "wait_step", "error")
_OMITTED = ("id", "declared", "status", "when")  # Of a schedule's entry.


def job(instance: Job, request: Request) -> dict[str, Any]:
    return _all_shown([instance], request)[instance.id]


def jobs(ids: list[str], request: Request) -> dict[str, dict[str, Any]]:
    # Named rows read like jobs, and a thousand model instances would cost more than all the rest.
    found = Job.objects.filter(pk__in=ids).values_list(*_READ, named=True)
    return _all_shown(list(found), request)


def _all_shown(found: list[Any], request: Request) -> dict[str, dict[str, Any]]:
    """A user sees what the admin would show. Only the admin key reads secrets."""
    waits = timeline.current_waits(found)
    masker_of = {} if permissions.has_key(request) else masked.maskers_of(found)
    return {job.id: _shown(job, waits.get(job.id), masker_of.get(job.id)) for job in found}


def _shown(job: Job, wait: timeline.Entry | None, masker: Masker | None) -> dict[str, Any]:
    fields = {name: getattr(job, name) for name in FIELDS}
    if masker:
        fields |= {name: masker.data(fields[name]) for name in ("meta", "progress")}
        fields["result"] = masker.returned(fields["result"])
        fields |= {"args": masker.args, "errors": masker.errors(job.errors)}
        wait = wait and wait.masked(masker)
    if wait:
        fields["waiting_for"] = wait.as_json()
    if timeline.is_held(job):
        fields["held"] = masker.error_line(job.error or "") if masker else job.error
    # Without USE_TZ, Django's times are local and say nothing of their offset.
    return fields | {name: fields[name].astimezone(UTC) for name in TIMES if fields[name]}


def steps(job: Job, entries: list[timeline.Entry], request: Request) -> list[dict[str, Any]]:
    if not permissions.has_key(request):
        masker = masked.masker_of(job)
        entries = [entry.masked(masker) for entry in entries]
    return [entry.in_full() for entry in entries]


def schedules(rows: list[Schedule], request: Request) -> list[dict[str, Any]]:
    items = []
    for entry in actions.entries(rows):
        shown = entry if permissions.has_key(request) else entry.masked()
        item = {name: value for name, value in asdict(shown).items() if name not in _OMITTED}
        item["enabled"] = entry.status == "enabled"
        for name in ("next_run", "last_run"):
            item[name] = item[name] and item[name].astimezone(UTC).isoformat()
        items.append(item)
    return items


class JSON(BaseRenderer):
    media_type = "application/json"
    format = "json"
    charset = None

    def render(self, data: Any, *args: Any, **kwargs: Any) -> bytes:
        return b"" if data is None else serialization.dumps(data).encode()


class AlwaysJSON(BaseContentNegotiation):
    def select_parser(self, request: Any, parsers: Any) -> Any:
        return parsers[0]

    def select_renderer(self, request: Any, renderers: Any, format_suffix: Any = None) -> Any:
        return renderers[0], JSON.media_type


class Refusal(APIException):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status_code = status


def error_response(error: Exception, context: object) -> Response | None:
    """None leaves the error to Django, which logs it and answers 500."""
    body: dict[str, Any] = {"message": str(error)}
    if isinstance(error, InvalidJob):
        return Response(body | ({"fields": {error.field: str(error)}} if error.field else {}), 400)
    if isinstance(error, DuplicateJob | JobExecuting):
        return Response(body, 409)
    if not isinstance(error, APIException):
        return None
    detail: Any = error.detail
    if isinstance(detail, dict):  # As some authentication classes give it.
        body["message"] = detail.get("detail", str(error.default_detail))
    challenge = getattr(error, "auth_header", None)
    return Response(body, error.status_code, headers=challenge and {"WWW-Authenticate": challenge})

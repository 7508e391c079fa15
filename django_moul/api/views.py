"""The viewset. Of the project's REST_FRAMEWORK setting it uses only the authentication classes."""

from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from math import ceil
from typing import Any

from django.db import IntegrityError
from django.http import HttpResponse
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.settings import api_settings
from rest_framework.viewsets import ViewSet

from django_moul import options, validation
from django_moul.api import parsers, permissions, renderers
from django_moul.api.renderers import Refusal
from django_moul.exceptions import InvalidJob
from django_moul.flows.emitting import emit_in
from django_moul.jobs.enqueue import enqueue_many, enqueue_one
from django_moul.jobs.layers import check_scope, current_scope
from django_moul.models import Job
from django_moul.operate import browse, filters, search, timeline
from django_moul.operate.browse import Position
from django_moul.operate.filters import Filters
from django_moul.schedules import actions, stored

PER_PAGE = 30
MAX_PER_PAGE = 500
SCHEDULES_PER_PAGE = 100
STEPS_PER_PAGE = 100
COUNT_TO = 10_000  # A search stops counting its matches here, if time has not run out first.

_FILTERS = ("state", "worker", "tag", "since", "until")
_SCHEDULE_QUERY = {"scope": check_scope, "name": stored.CHECKS["name"]}


class JobViewSet(ViewSet):
    permission_classes = [permissions.Guard]
    parser_classes = [parsers.Unread]
    renderer_classes = [renderers.JSON]
    content_negotiation_class = renderers.AlwaysJSON
    throttle_classes = ()
    versioning_class = metadata_class = schema = None

    def get_authenticators(self) -> list[BaseAuthentication]:
        hosts: Any = api_settings.DEFAULT_AUTHENTICATION_CLASSES
        return [authenticator() for authenticator in (permissions.AdminKey, *hosts)]

    def get_exception_handler(self) -> Any:
        return renderers.error_response

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        validation.clean({"queue": kwargs.get("queue")}, options.JOB, "option")

    def create(self, request: Request, queue: str) -> Response:
        allow = partial(permissions.check_may_enqueue, request)
        prepared = parsers.jobs(parsers.body(request) or "", queue, allow)
        if not isinstance(prepared, list):
            return Response(renderers.job(enqueue_one(prepared), request), 201)
        ids = enqueue_many(prepared)
        found = renderers.jobs(ids, request)
        # A job that is not kept may have run and been pruned already.
        return Response([found.get(job_id, {"id": job_id}) for job_id in ids], 201)

    def list(self, request: Request, queue: str) -> Response:
        ids, paging = _page_of_jobs(queue, parsers.query(request, parsers.LISTING))
        found = renderers.jobs(ids, request)
        return Response(paging | {"items": [found[job_id] for job_id in ids if job_id in found]})

    def retrieve(self, request: Request, queue: str, id: str) -> Response:
        return Response(renderers.job(_job(queue, id), request))

    def list_steps(self, request: Request, queue: str, id: str) -> Response:
        before = parsers.query(request, {"before": parsers.count}).get("before")
        job = _job(queue, id)
        found = timeline.timeline(job, STEPS_PER_PAGE + 1, before)
        entries = found[-STEPS_PER_PAGE:]
        earlier = entries[0].position if len(found) > STEPS_PER_PAGE else None
        return Response({"items": renderers.steps(job, entries, request), "before": earlier})

    def destroy(self, request: Request, queue: str, id: str) -> Response:
        job = _job(queue, id)
        permissions.check_may_delete(request, job)
        try:
            job.delete()
        except IntegrityError:
            raise Refusal(409, f"One of the project's own rows protects {job.id}.") from None
        return Response(status=204)

    def retry(self, request: Request, queue: str, id: str) -> Response:
        parsers.query(request, {})  # A `from_step` that was ignored would mean a plain retry.
        from_step = parsers.from_step(parsers.body(request))
        job = _job(queue, id)
        try:
            is_retried = job.retry(from_step=from_step)
        except InvalidJob as refusal:
            raise Refusal(409, str(refusal)) from None
        if not is_retried:
            raise Refusal(409, f"{job.id} is {job.state}, so it cannot be retried.")
        return Response(renderers.job(job, request))

    def cancel(self, request: Request, queue: str, id: str) -> Response:
        job = _job(queue, id)
        if not job.cancel():
            raise Refusal(409, f"{job.id} is {job.state}, so it cannot be cancelled.")
        return Response(renderers.job(job, request))

    def retry_jobs(self, request: Request, queue: str) -> Response:
        parsers.query(request, {})  # A filter that was ignored would mean every job.
        ids = parsers.ids(parsers.body(request))
        jobs = Job.objects.filter(queue=queue)
        retried = jobs.filter(pk__in=ids).retry(include_cancelled=True) if ids else jobs.retry()
        left_out = {"cancelled_left_out": retried.cancelled} if retried.cancelled else {}
        return Response({"success": True, "rows_affected": int(retried), **left_out})

    def list_schedules(self, request: Request) -> Response:
        given = parsers.query(request, _SCHEDULE_QUERY | {"page": parsers.count})
        rows = actions.stored_rows().filter(scope=_scope(request, given.get("scope")))
        if "name" in given:
            rows = rows.filter(name=given["name"])
        number, size = given.get("page", 1), SCHEDULES_PER_PAGE
        items = renderers.schedules(list(rows[(number - 1) * size : number * size]), request)
        return Response(_paging(number, size, rows.count()) | {"items": items})

    def schedule(self, request: Request) -> Response:
        parsers.query(request, {})  # A scope that was ignored would mean another tenant's schedule.
        allow = partial(permissions.check_may_enqueue, request)
        worker, given = parsers.schedule(parsers.body(request) or "", allow)
        scope = _scope(request, given.pop("scope", None))
        row = stored.store(worker, given.pop("name", ""), scope, given)
        return Response(renderers.schedules([row], request)[0])

    def unschedule(self, request: Request) -> Response:
        given = parsers.query(request, _SCHEDULE_QUERY)
        name = given.get("name", "")
        if not stored.remove(name, _scope(request, given.get("scope"))):
            raise NotFound(f"No stored schedule is named {name!r}.")
        return Response(status=204)

    def emit(self, request: Request) -> Response:
        event = parsers.event(parsers.body(request) or "")
        scope = _scope(request, event.pop("scope", None))
        is_stored = emit_in(scope, **event)
        return Response({"stored": is_stored}, 201 if is_stored else 200)

    def metrics(self, request: Request) -> HttpResponse:
        if not find_spec("prometheus_client"):
            raise Refusal(501, "Metrics need an extra: pip install 'django-moul[prometheus]'.")
        from django_moul.api import metrics

        return HttpResponse(metrics.exposition(), content_type=metrics.CONTENT_TYPE)


def _scope(request: Request, given: object) -> str:
    if given is None:
        return current_scope()
    permissions.check_may_choose_scope(request)
    return str(validation.clean({"scope": given}, {"scope": check_scope}, "key")["scope"])


def _job(queue: str, job_id: str) -> Job:
    with suppress(ValueError, Job.DoesNotExist):
        return Job.objects.get(queue=queue, pk=options.identifier(job_id))
    raise NotFound(f"The queue {queue!r} has no job {job_id!r:.100}.")


def _page_of_jobs(queue: str, given: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The page's ids, newest first, and the rest of the answer."""
    chosen = filters.parse({name: given.get(name) for name in _FILTERS} | {"queue": queue})
    number = given.get("page", 1)
    size = min(given.get("perPage", PER_PAGE), MAX_PER_PAGE)
    places = slice((number - 1) * size, number * size)
    before = _position_of(given["after"]) if "after" in given else given.get("before")
    if "q" in given:
        ids, total, coverage = _search(chosen, given["q"], before, places)
    else:
        jobs = chosen.jobs()
        total = jobs.count()
        coverage = {}
        newest = browse.older_than(jobs, before).order_by("-sequence", "-id")
        # Ids alone, so that the database neither sorts nor skips the long columns.
        ids = list(newest.values_list("id", flat=True)[places])
    return ids, _paging(number, size, total) | coverage


def _paging(number: int, size: int, total: int) -> dict[str, Any]:
    return {"page": number, "perPage": size, "totalItems": total, "totalPages": ceil(total / size)}


def _search(
    chosen: Filters, text: str, before: Position | None, places: slice
) -> tuple[list[str], int, dict[str, Any]]:
    """A search has a bounded time, so it also says whether it saw every job and where to go on."""
    found = browse.find(chosen, search.parse(text), before, wanted=places.stop, count_to=COUNT_TO)
    rest = found.rest_after(places.stop)
    coverage = {"complete": found.stopped_at is None, "next": rest and str(rest)}
    return [match.id for match in found.matches[places]], len(found.matches), coverage


def _position_of(job_id: str) -> Position:
    sequence = Job.objects.filter(pk=job_id).values_list("sequence", flat=True).first()
    if sequence is None:
        raise InvalidJob(f"No job has the id {job_id!r}; it may have been pruned.", "after")
    return Position(sequence, job_id)

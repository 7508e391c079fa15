"""The job list and its actions, and a job's own page."""

from collections.abc import Callable
from functools import partial

from django.contrib import messages
from django.contrib.admin.models import DELETION
from django.contrib.admin.utils import unquote
from django.core.exceptions import BadRequest
from django.db import IntegrityError
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse

from django_moul.admin import base, bulk, detail, display, flows, listing, rerun
from django_moul.admin.base import ReadOnlyAdmin, Report
from django_moul.core.transitions import Row
from django_moul.exceptions import InvalidJob
from django_moul.models import Job
from django_moul.operate import actions, filters

# The list


def list_view(page: ReadOnlyAdmin, request: HttpRequest) -> HttpResponse:
    page.require(request)
    given = listing.given(request.GET)
    jobs = refusal = None
    try:
        if request.method == "POST":
            return _act_in_bulk(page, request, given)
        jobs = listing.JobList(given, request.GET.get("before") or None)
    except InvalidJob as error:
        refusal = str(error)
    suggestions = listing.suggestions()
    meant = listing.meant(given, suggestions["worker"]) if jobs and not jobs.count else None
    return page.render(
        request,
        "job/list",
        title="Jobs",
        found=jobs,
        refusal=refusal,
        given=given,
        chosen=listing.chosen(given),
        states=filters.STATES,
        suggestions=suggestions,
        meant=meant,
        actions={
            name: action.label
            for name, action in bulk.ACTIONS.items()
            if page.may(request, action.permission)
        },
    )


def _act_in_bulk(page: ReadOnlyAdmin, request: HttpRequest, given: dict[str, str]) -> HttpResponse:
    action = bulk.ACTIONS.get(request.POST.get("action", ""))
    ticked = request.POST.getlist("_selected_action")
    is_across = request.POST.get("select_across", "0") not in ("", "0")
    if not action or not (ticked or is_across):
        page.message_user(request, "Choose some jobs and an action.", messages.WARNING)
        return HttpResponseRedirect(request.get_full_path())
    page.require(request, action.permission)
    query = listing.Query.parse(given)
    if is_across:
        subject = f"all jobs with {display.describe(given)}" if given else "all jobs"
    else:
        subject = ticked[0] if len(ticked) == 1 else f"{len(ticked)} selected jobs"
    return bulk.Bulk(page, request, action, subject, query.filters.states).respond(
        query.all_ids if is_across else ticked.copy,
        must_ask=is_across or action.verb != "retry",
    )


# One job


def detail_view(page: ReadOnlyAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
    name = request.POST.get("action", "")
    permission = "emit_events" if name == "emit" else "change_job"
    page.require(request, permission if request.method == "POST" else "")
    job = page.get_object(request, unquote(object_id))
    if not job:
        return _gone(page, request, object_id)
    if request.method != "POST":
        template = "job/live" if base.is_refresh(request) else "job/detail"
        return page.render(request, template, **detail.context(job))
    if name == "emit":
        return _emit(page, request, job)
    if name == "wake":
        sleep = flows.still_waiting(job, "sleep", request.POST.get("wait"))
        return page.perform(request, job.id, partial(flows.wake, job, sleep), job_id=job.id)
    if name == "retry":
        retry = partial(_retry, job, request.POST.get("state", job.state))
        return _ask_or_act(page, request, "retry", job, retry, must_ask=False)
    if name == "rerun":
        return _rerun(page, request, job)
    if name == "cancel":
        is_under_way = job.state == "executing" or bool(job.waits_for)
        cancel = partial(_cancel, job)
        return _ask_or_act(page, request, "cancel", job, cancel, must_ask=is_under_way)
    raise BadRequest("Unknown action.")


def _ask_or_act(
    page: ReadOnlyAdmin,
    request: HttpRequest,
    verb: actions.Verb,
    job: Job,
    action: Callable[[], Report],
    *,
    must_ask: bool,
) -> HttpResponse:
    if "confirmed" not in request.POST and not base.is_repeat(request):
        warnings = bulk.warnings_of(verb, [job.id])
        if must_ask or any(warnings.values()):
            return _ask(page, request, verb, job, **warnings)
    return page.perform(request, job.id, action, job_id=job.id)


def _rerun(page: ReadOnlyAdmin, request: HttpRequest, job: Job) -> HttpResponse:
    start = rerun.chosen(job, request.POST.get("entry"))
    if start and not rerun.is_confirmed(job, start, request.POST):
        return _ask(page, request, "rerun", job, **rerun.question(job, start))
    return page.perform(request, job.id, partial(rerun.act, job, start), job_id=job.id)


def _emit(page: ReadOnlyAdmin, request: HttpRequest, job: Job) -> HttpResponse:
    wait = flows.still_waiting(job, "event", request.POST.get("wait"))
    if not wait:
        return page.perform(request, job.id, lambda: flows.MOVED_ON, job_id=job.id)
    if why := flows.why_too_late(job, wait):
        refusal = (False, f"Nothing was emitted for the job: {why}.")
        return page.perform(request, job.id, lambda: refusal, job_id=job.id)
    form = flows.EmitForm(job, wait, request.POST if "confirmed" in request.POST else None)
    if form.is_valid():
        return page.perform(request, job.id, form.emit, job_id=job.id)
    return page.render(
        request, "job/emit", title="Emit an event", job=job, form=form, scope=wait.scope
    )


def delete_view(page: ReadOnlyAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
    page.require(request, "delete_job")
    job_id = unquote(object_id)
    job = page.get_object(request, job_id)
    if not job and not base.is_repeat(request):
        return _gone(page, request, object_id)
    deletion = bulk.foresee_deletion(page, request, [job_id])
    if job and (request.method != "POST" or not deletion.is_allowed):
        warnings = bulk.warnings_of("delete", [job_id])
        return _ask(page, request, "delete", job, deletion=deletion, **warnings)
    delete = partial(_delete, job or Job(id=job_id), request.POST.get("state"))
    page.perform(request, job_id, delete, job_id=job_id, flag=DELETION)
    return _to_list(page)


def _ask(
    page: ReadOnlyAdmin, request: HttpRequest, verb: str, job: Job, **warnings: object
) -> HttpResponse:
    fields = [("action", [verb]), ("state", [request.POST.get("state", job.state)])]
    return page.render(
        request,
        "confirm",
        title="Are you sure?",
        verb=verb,
        what=job.id,
        subject=job.id,
        back="../change/",
        job=job,
        **{"fields": fields} | warnings,
    )


def _gone(page: ReadOnlyAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
    text = f"There is no job {unquote(object_id)}. It may have been pruned or deleted."
    if base.is_refresh(request):
        return page.render(request, "job/gone", text=text)
    page.message_user(request, text, messages.WARNING)
    return _to_list(page)


def _to_list(page: ReadOnlyAdmin) -> HttpResponse:
    return HttpResponseRedirect(reverse(f"{page.admin_site.name}:django_moul_job_changelist"))


def _retry(job: Job, shown_state: str) -> Report:
    def is_as_shown(row: Row) -> bool:
        # A flow may have gone to sleep since the page was made, and a retry would wake it.
        is_not_due = row.state in ("scheduled", "retryable") and not row.waits_for
        is_held = row.waits_for == "code"
        return row.state == shown_state and (row.state == "discarded" or is_not_due or is_held)

    if actions.apply_where("retry", [job.id], is_as_shown):
        return True, "Retried the job."
    if job.state == shown_state == "discarded" and job.steps.filter(kind="undo").exists():
        return False, (
            "The job was not retried. An undo of it has started, so once all have ended it can "
            "only be rerun from its first step."
        )
    return False, f"The job was not retried: it is {job.state}."


def _cancel(job: Job) -> Report:
    if job.cancel():
        return True, "Cancelled the job."
    return False, f"The job was not cancelled: it is {job.state}."


def _delete(job: Job, shown_state: str | None) -> Report:
    def is_as_shown(row: Row) -> bool:
        # A colleague may have retried a dead job, which is then work that somebody is waiting for.
        return row.state == (shown_state or job.state) and row.state != "executing"

    try:
        if actions.apply_where("delete", [job.id], is_as_shown):
            return True, "Deleted the job."
    except IntegrityError:
        return False, "The job was not deleted: one of the project's own rows refers to it."
    if job.state == "executing":
        return False, "The job was not deleted: it is executing. Cancel it first."
    return False, "The job was not deleted: its state has changed since you were asked."

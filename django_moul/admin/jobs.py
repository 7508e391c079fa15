"""The job list and its actions, and a job's own page."""

from collections.abc import Callable
from functools import partial
from typing import Any

from django.contrib import admin
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.models import CHANGE, DELETION
from django.contrib.admin.utils import quote, unquote
from django.core.exceptions import BadRequest
from django.db.models import QuerySet
from django.forms import BooleanField
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, reverse
from django.utils.html import format_html

from django_moul.admin import actions, detail, display, listing
from django_moul.admin.actions import Report
from django_moul.admin.base import ReadOnlyAdmin
from django_moul.models import Job


class JobAdmin(ReadOnlyAdmin):
    list_display = ("summary", "state_badge", "queue", "enqueued")
    list_display_links = None
    list_filter = listing.FILTERS
    list_per_page = 50
    sortable_by = ()
    show_facets = admin.ShowFacets.NEVER
    search_fields = ("id",)
    search_help_text = "A job's whole id, or several."
    actions = ("retry", "retry_cancelled_too", "cancel", "delete_selected")

    def pages(self) -> list[URLPattern]:
        return admin.ModelAdmin.get_urls(self)

    def has_control_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "change_job")

    # The list

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require(request)
        return super().changelist_view(request, {"title": "Jobs", **(extra_context or {})})

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[listing.JobList]:
        return listing.JobList

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        return lookup in listing.NAMES  # Others could scan the table, or guess at masked values.

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Job], search_term: str
    ) -> tuple[QuerySet[Job], bool]:
        if not search_term.strip():
            return queryset, False
        ids = [word.strip("\"'") for word in search_term.replace(",", " ").split()]
        ids += [f"job_{word.upper().removeprefix('JOB_')}" for word in ids]
        return queryset.filter(pk__in=ids), False

    @admin.display(description="job")
    def summary(self, job: Job) -> str:
        return format_html(
            '<a href="{}/change/">{} <span class="moul-cause quiet">{}</span></a>'
            '<div class="moul-cause">{}</div>',
            f"./{quote(job.id)}",
            job.worker,
            job.id,
            job.error or "",
        )

    @admin.display(description="state")
    def state_badge(self, job: Job) -> str:
        return format_html(
            '<span class="moul-badge moul-{0}">{0}</span><div class="quiet">{1}</div>',
            job.state,
            f"attempt {job.attempt} of {job.max_attempts}" if job.attempt else "",
        )

    def enqueued(self, job: Job) -> str:
        return display.relative(job.inserted_at)

    @admin.action(description="Retry selected jobs", permissions=["control"])
    def retry(self, request: HttpRequest, jobs: Any) -> HttpResponse:
        return self._in_bulk(request, "Retry", partial(actions.retry, jobs))

    @admin.action(description="Retry selected jobs, even if cancelled", permissions=["control"])
    def retry_cancelled_too(self, request: HttpRequest, jobs: Any) -> HttpResponse:
        return self._in_bulk(request, "Retry", partial(actions.retry, jobs, include_cancelled=True))

    @admin.action(description="Cancel selected jobs", permissions=["control"])
    def cancel(self, request: HttpRequest, jobs: Any) -> HttpResponse:
        return self._in_bulk(request, "Cancel", partial(actions.cancel, jobs))

    @admin.action(description="Delete selected jobs", permissions=["delete"])
    def delete_selected(self, request: HttpRequest, jobs: Any) -> HttpResponse:
        return self._in_bulk(request, "Delete", partial(actions.delete, jobs))

    def _in_bulk(
        self, request: HttpRequest, verb: str, action: Callable[[], Report]
    ) -> HttpResponse:
        ids = request.POST.getlist(ACTION_CHECKBOX_NAME)
        if is_across := BooleanField().to_python(request.POST.get("select_across")):
            search = {"id": text} if (text := request.GET.get("q", "").strip()) else {}
            filters = display.describe(listing.filters_of(request) | search)
            subject = f"all jobs with {filters}" if filters else "all jobs"
        else:
            subject = ids[0] if len(ids) == 1 else f"{len(ids)} jobs: {', '.join(ids)}"
        if (is_across or verb != "Retry") and "confirmed" not in request.POST:
            fields = [(name, request.POST.getlist(name)) for name in _BULK_FIELDS]
            return self._confirm(request, verb, subject, request.get_full_path(), fields)
        return self.perform(request, subject, action, flag=DELETION if verb == "Delete" else CHANGE)

    def _confirm(
        self, request: HttpRequest, verb: str, subject: str, back: str, fields: Any = ()
    ) -> HttpResponse:
        context = {"verb": verb, "subject": subject, "back": back, "fields": fields}
        return self.render(request, "confirm", title="Are you sure?", **context)

    # One job

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        self.require(request, "change_job" if request.method == "POST" else "")
        if not (job := self.get_object(request, unquote(object_id))):
            return self._gone(request, object_id)
        if request.method != "POST":
            return self.render(request, "job/detail", **detail.context(job))
        if not (action := _BUTTONS.get(request.POST.get("action", ""))):
            raise BadRequest("Unknown action.")
        return self.perform(request, job.id, partial(action, job), job_id=job.id)

    def delete_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        self.require(request, "delete_job")
        if not (job := self.get_object(request, unquote(object_id))):
            return self._gone(request, object_id)
        if request.method != "POST":
            return self._confirm(request, "Delete", job.id, "../change/")
        delete = partial(actions.delete_one, job)
        self.perform(request, job.id, delete, job_id=job.id, flag=DELETION)
        return self._to_list()

    def _gone(self, request: HttpRequest, object_id: str) -> HttpResponse:
        text = f"There is no job {unquote(object_id)}. It may have been pruned or deleted."
        self.message_user(request, text, "warning")
        return self._to_list()

    def _to_list(self) -> HttpResponse:
        return HttpResponseRedirect(reverse(f"{self.admin_site.name}:django_moul_job_changelist"))


_BULK_FIELDS = ("action", "select_across", ACTION_CHECKBOX_NAME)
_BUTTONS = {"retry": actions.retry_one, "cancel": actions.cancel_one}
